import itertools
import json
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from PIL.PngImagePlugin import PngInfo

from inference import InputError, MagiflowWarning
from inference.cli.main import main
from inference.config.compose import compose
from inference.config.replay import replay
from inference.evaluation.metrics import psnr
from inference.media.video import iter_video
from inference.media.writer import write_video
from scripts.training.nano.scenes import MovingScene
from tests.media.clips import ffmpeg

pytestmark = pytest.mark.slow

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


def record_of(video):
    return json.loads(Path(f"{video}.json").read_bytes())


def settings_like(config, overrides):
    return replay(config, overrides, [])[0]


def test_a_saved_call_and_a_command_both_replay_to_the_same_file(nano):
    nano.variant(*QUICK, "fps=30000/1001")([(0, PROMPT), (0.3, "a red circle moves up")], seed=-1).save("a.mp4")
    assert main(["generate", "--like", "a.mp4.json", "-o", "b.mp4"]) == 0
    assert main(["generate", "--like", "b.mp4", "-o", "c.mp4"]) == 0
    assert Path("a.mp4").read_bytes() == Path("b.mp4").read_bytes() == Path("c.mp4").read_bytes()


def test_a_videos_preset_is_undone_and_what_was_typed_stays():
    assert main(["generate", PROMPT, "-o", "a.mp4", "preset=flowcache", "kv=window", *QUICK]) == 0
    assert record_of("a.mp4")["overrides"] == ["preset=flowcache", "kv=window", *QUICK]
    assert main(["generate", "--like", "a.mp4", "-o", "b.mp4", "preset=none"]) == 0
    assert record_of("b.mp4")["config"] == recorded("kv=window", *QUICK)
    assert recorded(*record_of("b.mp4")["overrides"]) == record_of("b.mp4")["config"]


def test_a_steered_session_without_an_end_replays_to_the_same_file(nano):
    with nano.variant("num_inference_steps=4", "progress=false").session(PROMPT, seed=3) as live:
        chunks = list(itertools.islice(live, 1))
        live.set_prompt("a red circle moves up")
        chunks += itertools.islice(live, 5)
        live.save("a.mp4", chunks)
    assert record_of("a.mp4")["endless"] is True
    assert len(record_of("a.mp4")["prompts"]) == 2
    assert main(["generate", "--like", "a.mp4", "-o", "b.mp4"]) == 0
    assert Path("a.mp4").read_bytes() == Path("b.mp4").read_bytes()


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
@pytest.mark.filterwarnings("ignore:The record's kv method stays")
def test_overrides_go_on_top_of_a_record_that_has_none(then, now, same_as):
    settings, overrides = replay(recorded(*then.split()), now.split())
    assert settings == compose(same_as.split()) == compose(overrides)


@pytest.mark.parametrize(
    ("then", "now", "same_as"),
    [
        ("preset=flowcache kv=window", "preset=none", "kv=window"),
        ("preset=flowcache kv=window kv.cut=on_entry", "preset=none", "kv=window kv.cut=on_entry"),
        ("preset=flowcache kv.bits=8 kv.mix_lambda=1", "preset=fast", "preset=fast kv.bits=8"),
        ("preset=turbo attention=sdpa", "preset=none seconds=1", "attention=sdpa seconds=1"),
        ("preset=fast reuse=teacache", "preset=none", "reuse=teacache"),
        ("preset=fast reuse=forecast", "preset=none", "reuse=forecast"),
        ("reuse=forecast alone_run=false", "preset=none", "reuse=forecast alone_run=false"),
        ("preset=fast alone_run=false", "preset=none", "alone_run=false"),
        ("kv=window kv.budget=2", "preset=flowcache", "preset=flowcache"),
        (
            "model=longlive kv=window +kv.extra=[1,{a:b}]",
            "seed=1",
            "model=longlive kv=window +kv.extra=[1,{a:b}] seed=1",
        ),
        ("model=nano_base negative_prompt=it's,${x}", "model=micro_base", "model=micro_base negative_prompt=it's,${x}"),
    ],
)
def test_recorded_overrides_tell_what_was_typed_and_the_new_ones_give_the_new_settings(then, now, same_as):
    settings, overrides = replay(recorded(*then.split()), now.split(), then.split())
    assert settings == compose(same_as.split()) == compose(overrides)


def test_the_preset_of_a_record_without_overrides_can_still_be_undone_after_a_replay():
    settings, overrides = replay(recorded("preset=fast", "kv=window", "kv.budget=2"), ["seed=5"])
    assert overrides == ["model=nano", "preset=fast", "kv=window", "kv.budget=2", "seed=5"]
    assert replay(asdict(settings), ["preset=none"], overrides)[0] == compose(["kv=window", "kv.budget=2", "seed=5"])


@pytest.mark.parametrize("overrides", [None, [], ["preset=theirs"]])
def test_a_preset_that_cannot_be_told_gives_a_warning(overrides):
    with pytest.warns(MagiflowWarning, match="reuse method stays.*give reuse="):
        replay(recorded("reuse=flowcache"), ["preset=none"], overrides)


def test_a_records_overrides_are_never_composed():
    Path("theirs.yaml").write_text("not: [yaml")
    odd = ["hydra.searchpath=[pkg://nowhere]", "kv=../theirs", "reuse._target_=builtins.print", "seed=${oc.env:HOME}"]
    settings, overrides = replay(recorded("preset=fast"), [], ["preset=fast", *odd, "((", ""])
    assert settings == compose(["preset=fast"]) == compose(overrides)
    assert not set(odd) & set(overrides)


@pytest.mark.parametrize(
    ("edit", "given", "warning"),
    [
        ({"prompt": "a blue square moves up"}, "a red circle moves up", 'Edit "text" under "prompts"'),
        ({"seed": 9}, "seed=9", 'Edit "seed" under "config"'),
    ],
)
def test_an_edit_that_is_not_read_says_where_to_make_it(edit, given, warning, monkeypatch, capsys):
    monkeypatch.setattr("inference.cli.writing.generate", lambda *arguments: None)
    Path("a.json").write_text(json.dumps(json.loads((RELEASED / "draft.mp4.json").read_bytes()) | edit))
    assert main(["generate", "--like", "a.json"]) == 0
    assert warning in capsys.readouterr().err
    assert main(["generate", "--like", "a.json", given]) == 0
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("edit", "warning"),
    [
        ({"size": "96x32"}, '"size" is not read'),
        ({"size": "480p"}, '"size" is not read'),
        ({"seconds": 9}, '"seconds" is not read'),
        ({"sed": 4}, "ignores: sed"),
        ({"size": "70x20", "width": 64, "height": 32}, ""),
    ],
)
def test_an_edit_of_the_config_that_is_not_read_gives_a_warning(edit, warning, monkeypatch, capsys):
    monkeypatch.setattr("inference.cli.writing.generate", lambda *arguments: None)
    record = json.loads((RELEASED / "draft.mp4.json").read_bytes())
    Path("a.json").write_text(json.dumps(record | {"config": record["config"] | edit}))
    assert main(["generate", "--like", "a.json"]) == 0
    printed = capsys.readouterr().err
    assert warning in printed
    assert bool(printed) == bool(warning)


DEEP = {"model": {"text_encoder": {}}, "kv": json.loads("[" * 200 + "]" * 200)}


@pytest.mark.parametrize(
    "edit", [{"overrides": "preset=fast"}, {"overrides": [3]}, {"endless": "yes"}, {"config": DEEP}]
)
def test_damaged_fields_are_refused(edit, capsys):
    Path("a.json").write_text(json.dumps(json.loads((RELEASED / "draft.mp4.json").read_bytes()) | edit))
    assert main(["generate", "--like", "a.json"]) == 2
    assert "is damaged" in capsys.readouterr().err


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


@pytest.mark.parametrize(
    "edit", [{"kv": "../theirs"}, {"kv": {"_target_": "inference.kv.compressor.Native", "a=1,b": 1}}]
)
def test_a_config_that_could_be_read_as_other_overrides_is_refused(edit):
    with pytest.raises(InputError, match="is damaged"):
        settings_like(recorded() | edit, [])


def test_a_recorded_class_replays_as_it_was_made_and_another_keeps_its_defaults():
    named, other = "kv._target_=examples.infinity_rope.InfinityRope", "kv._target_=examples.memrope.MemRope"
    config = recorded(named, "kv.positions=null", "kv.budget=2")
    assert replay(config, [named], [named, "kv.budget=2"])[0].kv == config["kv"]
    assert replay(config, [other], [named, "kv.budget=2"])[0].kv == recorded(other)["kv"]


def test_undoing_the_realtime_preset_brings_back_the_models_steps():
    then = ["model=longlive", "preset=realtime", "model.lora_alpha=3"]
    assert replay(recorded(*then), ["preset=none"], then)[0] == compose(["model=longlive", "model.lora_alpha=3"])


@pytest.mark.parametrize("has_overrides", [True, False])
@pytest.mark.parametrize(
    "then",
    [
        ["model=magi_24b_base", "model.name=mine", "model.root=/a b/c", "quant=int4", "preset=turbo"],
        ["model=skyreels_1.3b", "guidance_scale=3", 'negative_prompt=a\\ "b"\nc\\', "lora=[a.pt,b.pt]", "vae=tiny"],
        ["model=longlive", "model.sampler.steps=[1000,900,700,500,300,100]", "num_inference_steps=4", "kv=archive"],
        ["model=longlive", "preset=realtime", "model.root=here", "model.vae.path=there"],
    ],
)
def test_a_record_gives_back_its_settings_exactly(then, has_overrides):
    assert replay(recorded(*then), [], then if has_overrides else None)[0] == compose(then)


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
    again = ["generate", "--like", "joined", "-o", "again.gif"]
    assert main(again) == 2
    assert "'clip.mp4' has changed" in capsys.readouterr().err
    assert main([*again, "--video", "clip.mp4", "preset=none"]) == 2
    assert "vae's weights have changed, so it would make another video" in capsys.readouterr().err
    assert main([*again, "--video", "clip.mp4", "model=nano"]) == 0
    assert len(list(iter_video("again.gif"))) == 5 + 12


@pytest.mark.parametrize(
    ("edit", "given"), [({"objects": {"reuse": "Mine()"}}, "reuse=none"), ({"from_memory": ["latents"]}, "seed=3")]
)
def test_what_a_record_cannot_hold_needs_something_in_its_place(edit, given, monkeypatch, capsys):
    monkeypatch.setattr("inference.cli.writing.generate", lambda *arguments: None)
    Path("a.json").write_text(json.dumps(json.loads((RELEASED / "draft.mp4.json").read_bytes()) | edit))
    assert main(["generate", "--like", "a.json"]) == 2
    assert f"give {given.split('=')[0]}= in its place" in capsys.readouterr().err
    assert main(["generate", "--like", "a.json", given]) == 0


def test_a_joined_video_keeps_the_clips_sound_in_step_and_is_silent_after_it():
    write_video("silent.mp4", MovingScene("red", "circle", "right", 14, 30).draw(24), 24)
    beep = ["-itsoffset", "0.25", "-f", "lavfi", "-i", "sine=440:d=3"]  # starts late, and outlasts the picture
    ffmpeg("-i", "silent.mp4", *beep, "-c:v", "copy", "clip.mp4")
    assert main(["generate", PROMPT, "--video", "clip.mp4", "--join", *QUICK]) == 0
    samples = np.frombuffer(ffmpeg("-i", "out.mp4", "-f", "f32le", "-ar", "8000", "-").stdout, np.float32)
    loud = np.flatnonzero(np.abs(samples) > 0.05)
    np.testing.assert_allclose(np.array([loud[0], loud[-1], len(samples)]) / 8000, [0.25, 1, 1.5], atol=0.025)
    assert len(list(iter_video("out.mp4"))) == 36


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
    assert set(json.loads(Path("out.mp4.json").read_bytes())["weights"]) > {"denoiser", "text_encoder", "vae"}
    assert main(["generate", "--like", "out.mp4.json", "-o", "again.mp4"]) == 0
    assert Path("again.mp4").read_bytes() == Path("out.mp4").read_bytes()


def test_an_earlier_record_replays_from_a_picture_that_is_now_refused(tmp_path, capsys):
    info = PngInfo()
    info.add(b"gAMA", (100_000).to_bytes(4))
    Image.new("RGB", (64, 64), "teal").save(tmp_path / "linear.png", pnginfo=info)
    command = ["generate", "a red circle moves right", "--image", str(tmp_path / "linear.png"), "num_frames=8"]
    assert main([*command, "-o", str(tmp_path / "a.mp4")]) == 2
    assert "check_colours=false" in capsys.readouterr().err
    assert main([*command, "-o", str(tmp_path / "a.mp4"), "check_colours=false"]) == 0
    record = json.loads((tmp_path / "a.mp4.json").read_text())
    del record["config"]["check_colours"]
    record["overrides"].remove("check_colours=false")
    (tmp_path / "earlier.json").write_text(json.dumps(record))
    assert main(["generate", "--like", str(tmp_path / "earlier.json"), "-o", str(tmp_path / "b.mp4")]) == 0
    assert (tmp_path / "b.mp4").read_bytes() == (tmp_path / "a.mp4").read_bytes()
