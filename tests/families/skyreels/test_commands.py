"""SkyReels-V2 through the command line: its download, its record, `check`, `plan`, sweeps and the tiny decoder."""

import json
import re

import numpy as np
import pytest
import torch
from PIL import Image

import inference
from inference.cli.main import main
from inference.config.compose import quoted
from inference.evaluation.metrics import psnr
from inference.families.wan.taehv import TinyDecoder
from inference.selfcheck import speed
from inference.sweep import load_results
from scripts.checks.rehearsal.hub import Hub, Served
from tests.checkpoint.nano_hub import download_from

pytestmark = pytest.mark.slow

PROMPT = "a red circle"
REPOSITORY = "Skywork/SkyReels-V2-DF-1.3B-540P-Diffusers"


def read_frames(folder):
    return np.array([Image.open(file) for file in sorted(folder.glob("*.png"))])


@pytest.fixture
def hub(sky, tmp_path, monkeypatch):
    """A hub on loopback that has the small model, as diffusers saves it, under the release's name."""
    from tests.families.skyreels.test_parity import diffusers_vae

    diffusers_vae(sky.root / "vae").save_pretrained(tmp_path / "vae")
    folders = [tmp_path / "vae", *(sky.root / name for name in ("transformer", "text_encoder", "tokenizer"))]
    files = {f"{one.name}/{file.name}": Served.of(file.read_bytes()) for one in folders for file in one.iterdir()}
    with Hub(REPOSITORY, files) as hub:
        download_from(hub, tmp_path / "hub", monkeypatch)
        yield hub


def test_the_repository_is_downloaded_and_then_runs_offline(sky, hub):
    overrides = [one for one in sky.overrides if not one.startswith("model.root=")]
    overrides += [f"model.config={quoted(sky.root / 'transformer')}", "num_frames=13"]
    assert main(["download", *overrides]) == 0
    requests, made = hub.requests, inference.load(*overrides)(PROMPT)
    assert hub.requests == requests
    assert made.record["revisions"] == {REPOSITORY: hub.refs["main"]}
    assert np.array_equal(made.frames, sky.pipeline("num_frames=13")(PROMPT).frames)


def test_a_video_is_made_again_from_its_record(sky, tmp_path):
    own = ("negative_prompt=blue", "guidance_scale=3", "model.sampler.addnoise_condition=20", "num_frames=30")
    assert main(["generate", PROMPT, *sky.overrides, *own, "-o", str(tmp_path / "first.mp4")]) == 0
    assert main(["generate", "--like", str(tmp_path / "first.mp4"), "-o", str(tmp_path / "again")]) == 0
    assert np.array_equal(read_frames(tmp_path / "again"), sky.pipeline(*own)(PROMPT).frames)


def test_the_tiny_decoder_resumes_a_clips_continuation_in_its_second_segment(sky, tmp_path):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        weights = TinyDecoder().state_dict(prefix="decoder.")
    weights["decoder.22.bias"].fill_(0.5)
    torch.save(weights, tmp_path / "taew2_1.pth")
    pipe = sky.pipeline("vae=tiny", f"vae.path={quoted(tmp_path / 'taew2_1.pth')}", "save_every_seconds=0")
    clip = np.random.default_rng(0).integers(0, 256, (11, 32, 48, 3), np.uint8)
    arguments = sky.embeds | {"video": clip, "num_frames": 30}
    out = pipe(**arguments)
    assert torch.equal(out.latents, sky.run(**arguments).latents)
    assert np.array_equal(out.frames, pipe.vae.decode(out.latents[0])[5:35])

    stopped = iter(pipe.stream(**arguments, resume=tmp_path / "state"))
    for _ in range(3):
        next(stopped)
    resumed = pipe.stream(**arguments, resume=tmp_path / "state")
    assert resumed.sampler.step > 7
    assert np.array_equal(np.concatenate(list(resumed)), out.frames)


@pytest.mark.parametrize("mode", ["model.sampler.ar_step=2", "model.sampler.ar_step=0 model.sampler.block_frames=1"])
def test_check_repeats_diffusers_result(sky, capsys, monkeypatch, mode):
    monkeypatch.setattr(speed, "KERNEL_SECONDS", 0.01)
    assert main(["check", *sky.overrides, *mode.split()]) == 0
    assert re.search("small SkyReels, two segments .*: right", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("model", "card", "advice"),
    [("skyreels_1.3b", 12, "kv.offload=true"), ("skyreels_14b", 24, "kv.offload=true offload=true")],
)
def test_plan_fits_the_same_video_on_a_small_card(capsys, model, card, advice):
    main(["plan", f"model={model}", "--memory", str(card)])
    assert re.search(rf"^It fits .*, with {advice} chosen automatically", capsys.readouterr().out, re.MULTILINE)


@pytest.mark.parametrize("start", [{}, {"image": "photo.png"}], ids=["text", "image"])
def test_a_sweep_scores_a_preset_beside_plain_steps(sky, tmp_path, no_plots, monkeypatch, start):
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (48, 32), "red").save("photo.png")
    (tmp_path / "prompts.jsonl").write_text(json.dumps({"prompt": PROMPT, **start}))
    command = ["sweep", "--prompts", str(tmp_path / "prompts.jsonl"), "-o", str(tmp_path / "runs")]
    assert main([*command, *sky.overrides, "num_frames=29", "preset=fast"]) == 0
    results = load_results(tmp_path / "runs").set_index("setting")
    exact, fast = (sky.pipeline("num_frames=29", preset)(PROMPT, **start) for preset in ("preset=none", "preset=fast"))
    assert results.loc["preset=fast", "psnr"] == pytest.approx(psnr(fast.frames, exact.frames))
    (plain,) = (name for name in results.index if name.startswith("num_inference_steps="))
    assert fast.stats["flops"] <= results.loc[plain, "flops"] < exact.stats["flops"]
