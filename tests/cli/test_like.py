import json
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from inference import InputError
from inference.cli.main import main
from inference.config.compose import compose
from inference.config.replay import settings_like
from inference.evaluation.metrics import psnr
from inference.media.video import iter_video
from inference.media.writer import write_video
from inference.worlds.nano.scenes import MovingScene

PROMPT = "a red circle moves right"
QUICK = ["num_inference_steps=8", "num_frames=12", "device=cpu", "progress=false"]
RELEASED = Path(__file__).parents[1] / "data" / "released"


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def frames_in(folder):
    return np.stack([Image.open(file) for file in sorted(Path(folder).glob("*.png"))])


def recorded(*overrides):
    return json.loads(json.dumps(asdict(compose(overrides))))


def test_a_saved_call_and_a_command_both_replay_to_the_same_file(nano):
    nano.variant(*QUICK, "fps=30000/1001")([(0, PROMPT), (0.3, "a red circle moves up")], seed=-1).save("a.mp4")
    assert main(["generate", "--like", "a.mp4.json", "-o", "b.mp4"]) == 0
    assert main(["generate", "--like", "b.mp4", "-o", "c.mp4"]) == 0
    assert Path("a.mp4").read_bytes() == Path("b.mp4").read_bytes() == Path("c.mp4").read_bytes()


def test_a_record_of_the_first_release_gives_its_frames(capsys):
    assert main(["generate", "--like", str(RELEASED / "draft.mp4.json"), "-o", "frames"]) == 0
    assert psnr(frames_in("frames"), np.load(RELEASED / "draft.npz")["frames"]) > 55
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("then", "now", "same_as"),
    [
        ("preset=fast kv=window seed=3", "preset=none", "kv=window seed=3"),
        ("preset=flowcache", "preset=balanced reuse.damping=0.5", "preset=balanced reuse.damping=0.5"),
        ("preset=fast", "reuse=teacache", "reuse=teacache alone_run=false"),
        ("kv=window kv.budget=2", "preset=fast reuse=teacache", "kv=window kv.budget=2 preset=fast reuse=teacache"),
        ("seconds=1 size=96x32", "num_frames=4", "num_frames=4 width=96 height=32"),
        ("num_frames=8", "model=micro", "model=micro num_frames=8"),
        ("model=longlive seed=2", "model=nano", "seed=2"),
        ("model.root=here", "model.root=there", "model.root=there"),
        ("model=magi_4.5b_base cache_dir=theirs parallel=context", "", "model=magi_4.5b_base"),
    ],
)
def test_overrides_go_on_top_of_the_record(then, now, same_as):
    assert settings_like(recorded(*then.split()), now.split()) == compose(same_as.split())


def test_nothing_in_a_record_is_interpolated():
    config = recorded("model=nano_base")
    config["negative_prompt"] = config["model"]["weights"] = r"${oc.env:HOME} \${x}"
    settings = settings_like(config, [])
    assert settings.negative_prompt == settings.model.weights == r"${oc.env:HOME} \${x}"


@pytest.mark.parametrize(
    ("path", "value"),
    [
        (["reuse", "_target_"], "builtins.print"),
        (["reuse", "_target_"], "inference.kv.compressor.Full"),
        (["model", "family"], "their_module.Family"),
        (["model", "special_tokens"], "https://example.invalid/tokens.npz"),
        (["kv", "budget"], [{"_target_": "builtins.print"}]),
    ],
)
def test_code_that_is_not_built_in_is_refused(path, value):
    config = recorded()
    config[path[0]][path[1]] = value
    with pytest.raises(InputError, match="not built in"):
        settings_like(config, [])


def test_the_user_can_vouch_for_a_target():
    config, target = recorded("reuse._target_=mine.Every", "+reuse.stride=3"), "reuse._target_=mine.Every"
    assert settings_like(config, [target]).reuse == {"_target_": "mine.Every", "stride": 3}
    Path("reuse").mkdir()
    Path("reuse/mine.yaml").write_text("_target_: mine.Every\nstride: 2\n")
    assert settings_like(config, ["reuse=mine"]).reuse == {"_target_": "mine.Every", "stride": 2}


def test_join_puts_the_continuation_right_after_the_clip_and_a_replay_notices_changes(nano, capsys):
    write_video("clip.mp4", MovingScene("red", "circle", "right", 14, 30).draw(11), 24)
    assert main(["generate", PROMPT, "--video", "clip.mp4", "--join", "-o", "joined", *QUICK, "seconds=0.5"]) == 0
    assert "seconds=0.5 is 12 frames" in capsys.readouterr().err
    expected = [*iter_video("clip.mp4"), *nano.variant(*QUICK)(PROMPT, video="clip.mp4").frames]
    np.testing.assert_array_equal(frames_in("joined"), expected)

    record = json.loads(Path("joined/record.json").read_bytes())
    record["weights"]["vae"] = "0"
    Path("joined/record.json").write_text(json.dumps(record))
    write_video("clip.mp4", np.stack(expected[:5]), 24)
    assert main(["generate", "--like", "joined", "-o", "again.gif"]) == 0
    assert len(list(iter_video("again.gif"))) == 5 + 12
    errors = capsys.readouterr().err
    assert "'clip.mp4' has changed" in errors
    assert "vae's weights have changed" in errors


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"format": "magiflow.record", "version": 1, "config": 3}'])
def test_a_file_that_is_no_record_is_one_line(text, capsys):
    Path("a.json").write_text(text)
    assert main(["generate", "--like", "a.json"]) == 2
    assert "is no record" in capsys.readouterr().err


def test_causal_wan_joins_and_replays(small_wan, capsys):
    write_video("clip.mp4", MovingScene("red", "circle", "right", 14, 30).draw(11), 16)
    command = ["generate", PROMPT, "--video", "clip.mp4", "--join", *small_wan.overrides, "seconds=0.5"]
    assert main([*command, "guidance_scale=5"]) == 2
    assert "distilled in" in capsys.readouterr().err
    assert main(command) == 0
    assert len(list(iter_video("out.mp4"))) == 11 + 8
    assert set(json.loads(Path("out.mp4.json").read_bytes())["weights"]) == {"denoiser", "text_encoder", "vae"}
    assert main(["generate", "--like", "out.mp4.json", "-o", "again.mp4"]) == 0
    assert Path("again.mp4").read_bytes() == Path("out.mp4").read_bytes()
