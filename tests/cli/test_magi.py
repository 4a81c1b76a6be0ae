import json
import re
import shutil

import imageio.v3 as iio
import numpy as np
import pytest
import torch
from PIL import Image

from inference.cli.main import main
from inference.families.magi.settings import FLAGS
from inference.media.writer import write_video

PROMPT = "A red fox runs through deep snow, then sleeps."
SHORT = ("num_frames=14", "num_inference_steps=4", "progress=false", "device=cpu")


@pytest.fixture(autouse=True)
def _environment(monkeypatch, tmp_path, parity):
    monkeypatch.chdir(tmp_path)
    for flag in FLAGS:
        monkeypatch.delenv(flag, raising=False)
    monkeypatch.setenv("PAD_HQ", "1")
    monkeypatch.setenv("PAD_DURATION", "true")
    monkeypatch.setenv("SPECIAL_TOKEN_PATH", str(parity / "checkpoints" / "special_tokens.npz"))


@pytest.fixture
def magi(parity):
    def run(*arguments, config=parity / "cases" / "distill_t2v" / "config.json"):
        return main(["magi", "--config_file", str(config), "--prompt", PROMPT, "--output_path", "out.mp4", *arguments])

    return run


def record(folder):
    return json.loads((folder / "out.mp4.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "prefix"), [("t2v", 0), ("i2v", 1), ("v2v", 3)])
def test_each_mode_makes_the_video_of_upstreams_noise(magi, case, tmp_path, mode, prefix):
    pixels = np.random.default_rng(0).integers(0, 256, (12, 48, 80, 3), np.uint8)
    Image.fromarray(pixels[0]).save("first.png")
    write_video(tmp_path / "clip.mp4", pixels, 24)
    flags = {"t2v": [], "i2v": ["--image_path", "first.png"], "v2v": ["--prefix_video_path", "clip.mp4"]}[mode]
    assert magi("--mode", mode, *flags, *SHORT) == 0
    assert record(tmp_path)["prefix_latent_frames"] == prefix

    latent_frames = (4 + prefix + 1) // 2 * 2
    noise = torch.randn(1, 16, latent_frames, 6, 10, generator=torch.Generator().manual_seed(1234))
    inputs = {"t2v": {}, "i2v": {"image": "first.png"}, "v2v": {"video": "clip.mp4"}}[mode]
    frames = case("distill_t2v").pipeline(*SHORT)(PROMPT, latents=noise, **inputs).frames
    write_video(tmp_path / "expected.mp4", frames, 24)
    got, expected = (iio.imread(name, plugin="FFMPEG").astype(float) for name in ("out.mp4", "expected.mp4"))
    assert got.shape == (14, 48, 80, 3)
    assert np.abs(got - expected).mean() < np.abs(got - np.roll(expected, 8, axis=0)).mean() / 4


def test_a_flowcache_yaml_is_used(magi, tmp_path, capsys):
    text = (
        "rel_l1_thresh: 1e-1\n\nwarmup_steps: 2\ndiscard_nearly_clean_chunk: true\ncompress_kv_cache: true\n"
        "total_cache_chunk_nums: 5\nlog: false\n"
    )
    (tmp_path / "fast.yaml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert magi("--additional_config", "fast.yaml", "--print_peak_memory", "progress=false", "device=cpu") == 0
    made, printed = record(tmp_path), capsys.readouterr()
    assert (made["config"]["reuse"]["threshold"], made["config"]["kv"]["budget"]) == (0.1, 1)
    assert 6 * 2 < made["stats"]["chunk_runs"] < 6 * 16
    assert f"Peak memory on cpu: {made['stats']['peak_memory_bytes'] / 1e9:.2f} GB" in printed.out
    assert "not used: log" in printed.err


def test_in_upstreams_checkout_with_settings_that_do_not_apply(magi, parity, tmp_path, monkeypatch, capsys):
    monkeypatch.delenv("SPECIAL_TOKEN_PATH")
    (tmp_path / "example" / "assets").mkdir(parents=True)
    shutil.copy(parity / "checkpoints" / "special_tokens.npz", "example/assets")
    (tmp_path / "checkpoints").symlink_to(parity / "checkpoints")
    config = json.loads((parity / "cases" / "distill_t2v" / "config.json").read_text())
    config["engine_config"] |= {"cp_size": 8, "pp_size": 2, "enable_cuda_graph": True}
    (tmp_path / "example" / "c.json").write_text(json.dumps(config))
    assert magi(*SHORT, config="example/c.json") == 0
    assert re.findall(r"^note: (\w+)", capsys.readouterr().err, re.M) == ["cp_size", "pp_size", "enable_cuda_graph"]
    assert record(tmp_path)["config"]["model"]["special_tokens"] == "example/assets/special_tokens.npz"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--mode", "i2v"], "--mode i2v needs --image_path"),
        (["--mode", "v2v"], "--mode v2v needs --prefix_video_path"),
        (["--image_path", "a.png"], "--mode t2v does not read --image_path. Use --mode i2v"),
        (["--additional_config", "absent.yaml"], "Cannot read absent.yaml"),
    ],
)
def test_bad_arguments_are_refused(magi, capsys, tmp_path, arguments, message):
    assert magi(*arguments) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
