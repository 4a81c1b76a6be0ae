"""What a command or a `save` may replace, and what it must leave alone."""

import json
import os
import shutil
import wave
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from inference import InputError
from inference.cli.main import main
from inference.cli.writing import Clip, default_output, expected_seconds, reserved
from inference.config.compose import compose
from inference.engine.session import Session
from inference.media import outputs
from inference.media.writer import open_writer, write_video
from tests.media.clips import ffmpeg, numbered, save

PROMPT = "a red circle moves right"
QUICK = ["num_inference_steps=4", "num_frames=4", "device=cpu", "progress=false"]
RELEASED = Path(__file__).parents[1] / "data" / "released"
RECORD = {"format": "magiflow.record", "seed": 1}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def files():
    return {file: file.read_bytes() for file in Path().rglob("*") if file.is_file()}


def may_replace(name):
    try:
        with reserved(Path(name), [], overwrite=False):
            return True
    except InputError as error:
        if "--overwrite" not in str(error):
            raise
        return False


@pytest.mark.parametrize(
    "arguments",
    [
        "fox --video a.mp4 -o a.mp4",
        "fox --video a.mp4 --join -o frames/../a.mp4",
        "fox --video link.mp4 -o a.mp4",
        "fox --video a.mp4 -o link.mp4",
        "fox --video hard.mp4 -o a.mp4",
        "fox --video here/a.mp4 -o a.mp4",
        "fox --image frames/00001.png -o frames",
        "fox --image frames/00001.png -o here/frames/",
        "--prompts cues.mp4 -o cues.mp4",
        "--like draft.mp4.json -o draft.mp4 seed=3",
        "--like draft.mp4 -o draft.mp4",
        "--like continued.json -o a.mp4",
    ],
)
def test_an_input_is_never_replaced(arguments, capsys):
    write_video("a.mp4", numbered(4), 24, RECORD)
    write_video("frames", numbered(2), 24, RECORD)
    os.symlink("a.mp4", "link.mp4")
    os.symlink(".", "here")
    os.link("a.mp4", "hard.mp4")
    Path("cues.mp4").write_text("0 a fox")
    record = json.loads(Path(shutil.copy(RELEASED / "draft.mp4.json", ".")).read_bytes())
    Path("continued.json").write_text(json.dumps(record | {"video": "a.mp4"}))
    before = files()
    assert main(["generate", *arguments.split(), "--overwrite"]) == 2
    assert "which is an input" in capsys.readouterr().err
    assert files() == before


@pytest.mark.parametrize("name", ["a.mp4", "a.gif", "a"])
def test_only_our_own_unedited_output_is_replaced(name):
    output, record = Path(name), outputs.record_path(Path(name))
    write_video(output, numbered(3), 24, RECORD | {"prompt": "é", "steps": {1: (2, 0.1)}})
    assert may_replace(output)
    picture = outputs.media_files(output)[-1]
    for file, edit in [
        (picture, lambda data: data[:-1] + b"?"),
        (record, lambda data: data.replace(b'"seed": 1', b'"seed": 2')),
        (record, lambda _: b'{"title": "my holiday"}'),
        (record, lambda _: b"[1]"),
    ]:
        data = file.read_bytes()
        file.write_bytes(edit(data))
        assert not may_replace(output)
        file.write_bytes(data)
    assert may_replace(output)
    record.unlink()
    assert not may_replace(output)


def test_a_moved_output_and_an_empty_file_are_replaced_but_not_another_programs_json_or_a_pipe():
    write_video("a.mp4", numbered(3), 24, RECORD)
    os.rename("a.mp4", "b.mp4")
    os.rename("a.mp4.json", "b.mp4.json")
    Path("empty.mp4").touch()
    Path("c.mp4.json").write_text("{}")
    assert [may_replace(name) for name in ("b.mp4", "empty.mp4", "c.mp4")] == [True, True, False]
    os.mkfifo("pipe.mp4")
    with pytest.raises(InputError, match="not a regular file"):
        may_replace("pipe.mp4")


def test_an_earlier_releases_output_is_our_own_until_it_is_edited():
    shutil.copytree(RELEASED / "91c7963" / "fast", "frames", copy_function=shutil.copy)
    [source] = RELEASED.glob("91c7963/batch/*seed0.mp4")
    shutil.copy(source, "a.mp4")
    shutil.copy(f"{source}.json", "a.mp4.json")
    assert may_replace("frames")
    assert may_replace("a.mp4")
    later = os.path.getmtime("frames/record.json") + 60
    os.utime("frames/00003.png", (later, later))
    assert not may_replace("frames")
    for edit in (["-vf", "hflip"], ["-frames:v", "3", "-c", "copy"]):
        ffmpeg("-i", source, *edit, "a.mp4")
        os.utime("a.mp4", (0, 0))  # as if an old file had been moved here
        assert not may_replace("a.mp4")


@pytest.mark.slow
def test_overwrite_replaces_a_strangers_video_and_ours_then_needs_none(capsys):
    theirs = save(Path("a.mp4"), numbered(3)).read_bytes()
    assert main(["generate", PROMPT, "-o", "a.mp4", *QUICK]) == 2
    assert "--overwrite" in capsys.readouterr().err
    assert files() == {Path("a.mp4"): theirs}
    assert main(["generate", PROMPT, "-o", "a.mp4", "--overwrite", *QUICK]) == 0
    assert main(["generate", PROMPT, "-o", "a.mp4", "seed=5", *QUICK]) == 0
    assert json.loads(Path("a.mp4.json").read_bytes())["seed"] == 5


def test_a_file_that_appears_during_the_run_is_kept(monkeypatch, capsys):
    decode = Session.decode
    monkeypatch.setattr(Session, "decode", lambda *arguments: Path("a.mp4").write_text("mine") and decode(*arguments))
    assert main(["generate", PROMPT, "-o", "a.mp4", *QUICK]) == 2
    assert "4 frames are in a.partial.mp4" in capsys.readouterr().err
    assert Path("a.mp4").read_text() == "mine"


@pytest.mark.slow
def test_a_second_run_without_a_name_keeps_the_first():
    assert main(["generate", PROMPT, "seed=-1", *QUICK]) == 0
    first = files()
    assert main(["generate", "--like", "out.mp4.json"]) == 0
    assert first.items() <= files().items()
    assert Path("out-2.mp4").read_bytes() == first[Path("out.mp4")]


def test_the_next_free_name_spares_a_lone_record_and_resuming_finds_its_state():
    assert default_output(resume=False) == Path("out.mp4")
    Path("out.mp4").touch()
    Path("out-2.mp4.json").touch()
    assert default_output(resume=False) == Path("out-3.mp4")
    Path("out-5.mp4.resume").mkdir()
    assert default_output(resume=True) == Path("out-5.mp4")


@pytest.mark.slow
def test_a_batch_and_a_replay_go_on_after_a_kill_between_the_renames(monkeypatch, capsys):
    Path("prompts.txt").write_text(PROMPT)
    batch = ["generate", "--batch", "prompts.txt", "-o", "videos", *QUICK]
    with monkeypatch.context() as patch:
        patch.setattr(outputs, "move_into_place", lambda *_: None)  # the record's rename never comes
        assert main(batch) == 0
        assert main(["generate", PROMPT, "-o", "a.mp4", *QUICK]) == 0
    assert not list(Path().rglob("*.json"))
    assert main(batch) == 0
    assert "1 finished, 0 to make" in capsys.readouterr().err
    assert main(["generate", "--like", "a.mp4.json", "-o", "b.mp4"]) == 0


def test_save_replaces_any_file_but_its_input(nano):
    pipe = nano.variant(*QUICK)
    clip = save(Path("clip.mp4"), numbered(8)).read_bytes()
    os.symlink("clip.mp4", "link.mp4")
    out = pipe(PROMPT, video="link.mp4")
    with pytest.raises(InputError, match="is an input"):
        out.save("clip.mp4")
    with pipe.session(PROMPT, video="clip.mp4") as live, pytest.raises(InputError, match="is an input"):
        live.save("link.mp4", [next(live)])
    assert Path("clip.mp4").read_bytes() == clip
    out.save(shutil.copy("clip.mp4", "other.mp4"))
    assert may_replace("other.mp4")


def test_a_link_to_a_folder_stays_a_link():
    Path("disk/frames").mkdir(parents=True)
    os.symlink("disk/frames", "frames")
    for count in (3, 2):
        write_video("frames", numbered(count), 24, RECORD)
    assert os.listdir("disk") == ["frames"]
    assert Path("frames").is_symlink()
    np.testing.assert_array_equal([Image.open(file) for file in outputs.media_files(Path("frames"))], numbered(2))


@pytest.mark.parametrize(
    ("length", "seconds"),
    [("seed=0", 6), ("seconds=null", 6), ("preset=short", 1), ("num_frames=48", 2), ("seconds=9", 6)],
)
def test_prompts_take_turns_over_the_length_that_a_restyled_video_gets(length, seconds):
    Path("preset").mkdir()
    Path("preset/short.yaml").write_text("# @package _global_\nseconds: 1\n")
    overrides = ["model=micro_wan", "strength=0.5", "fps=24", length]
    assert expected_seconds(compose(overrides), overrides, save(Path("clip.mp4"), numbered(144))) == seconds


def test_a_joined_folder_gets_the_sound_and_a_gif_says_that_it_has_none(capsys):
    clip = save(Path("clip.mp4"), numbered(24), "-f lavfi -i sine=d=1:r=8000")
    settings = compose(["width=48", "height=32"])
    assert Clip.open(clip, settings, Path("a.gif")).sound is None
    assert "a GIF has no sound" in capsys.readouterr().err
    with open_writer(Path("frames"), 24, 8) as writer:
        joined = Clip.open(clip, settings, Path("frames"))
        writer.sound = joined.sound
        for chunk in joined.chunks(settings):
            writer.write(chunk)
        writer.write(numbered(12))
        writer.record = RECORD
    assert capsys.readouterr().err == ""
    with wave.open("frames/sound.wav") as sound:
        samples = np.frombuffer(sound.readframes(10**6), f"i{sound.getsampwidth()}")
    loud = np.flatnonzero(np.abs(samples) > samples.max() / 2)
    np.testing.assert_allclose(np.array([loud[0], loud[-1], len(samples)]) / 8000, [0, 1, 1.5], atol=0.025)
    write_video("frames", numbered(1), 24, RECORD)
    assert sorted(os.listdir("frames")) == ["00000.png", "record.json"]


@pytest.mark.parametrize(
    ("overrides", "note"),
    [
        ([], "cropped and resized from 48x32 to 64x64"),
        (["fit=stretch"], "stretched and resized"),
        (["size=96x64", "fps=12"], "is resized from 48x32 to 96x64 and resampled from 24 to 12 fps"),
    ],
)
def test_join_says_what_becomes_of_the_clip(overrides, note, capsys):
    Clip.open(save(Path("clip.mp4"), numbered(8)), compose(overrides), Path("a.mp4"))
    assert note in capsys.readouterr().err
