import json

import pytest

from inference.errors import InputError, MagiflowWarning
from inference.media.prompts import (
    MAX_PROMPT_CHARS,
    Cue,
    Shot,
    check_prompt,
    read_cues,
    read_prompts,
    read_shots,
    vbench_name,
)

PROMPTS = ['# a fox, "red"', "${x} 1_1", "=1+1 <script>", "雪中的狐狸, café", "3 cats\u2028play"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", " \n\n\t\n"])
def test_files_read_the_same_however_they_were_saved(tmp_path, encoding, newline):
    path = tmp_path / "prompts.txt"
    path.write_bytes(newline.join(PROMPTS).encode(encoding))
    assert read_prompts(path) == PROMPTS
    path.write_bytes("".join(f"{i} {text}{newline}" for i, text in enumerate(PROMPTS)).encode(encoding))
    assert read_cues(path) == [Cue(i, text) for i, text in enumerate(PROMPTS)]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_another_encoding_is_named_as_the_cause(tmp_path, encoding):
    (tmp_path / "a.txt").write_bytes(("a café" if encoding == "cp1252" else "a fox").encode(encoding))
    with pytest.raises(InputError, match=r"a\.txt.*not UTF-8"):
        read_prompts(tmp_path / "a.txt")


@pytest.mark.parametrize(
    ("time", "seconds"),
    [("2.5 ", 2.5), ("2.5s ", 2.5), ("2.5 s ", 2.5), ("2: ", 2), ("2\t", 2), ("1:30 ", 90), ("0:02.5 ", 2.5)],
)
def test_ways_to_write_a_time(tmp_path, time, seconds):
    (tmp_path / "a.txt").write_text(f"0 a fox\n{time}snow falls")
    assert read_cues(tmp_path / "a.txt") == [Cue(0, "a fox"), Cue(seconds, "snow falls")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1 a fox", "line 1: the first prompt starts at 1 s"),
        ("0 a fox\n\n2 a cat\n2 a dog", "line 4: 2 s is not after 2 s"),
        ("0 a fox\na cat", "line 2: 'a' is not a time"),
        ("0 a fox\n2,5 a cat", "line 2: '2,5' is not a time"),
        ("0 a fox\n1:5 a cat", "line 2: '1:5' is not a time"),
        ("0 a fox\n-1 a cat", "line 2: '-1' is not a time"),
        ("0 a fox\n2", "line 2: The prompt is blank"),
        ("\n \n", "is empty"),
    ],
)
def test_a_bad_cue_names_its_line(tmp_path, text, message):
    (tmp_path / "a.txt").write_text(text)
    with pytest.raises(InputError, match=message):
        read_cues(tmp_path / "a.txt")


def test_a_missing_file_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"a\.txt.*No such file"):
        read_prompts(tmp_path / "a.txt")


def test_blank_and_over_long_prompts_are_refused(tmp_path):
    check_prompt("x" * MAX_PROMPT_CHARS)
    with pytest.raises(InputError, match="blank"):
        check_prompt(" \n")
    (tmp_path / "a.txt").write_text("a fox\n" + "x" * (MAX_PROMPT_CHARS + 1))
    with pytest.raises(InputError, match="line 2: The prompt has 20,001 characters"):
        read_prompts(tmp_path / "a.txt")


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n\r\n")])
def test_jsonl_gives_each_prompt_a_file_beside_it(tmp_path, encoding, newline):
    (tmp_path / "a b.png").touch()
    (tmp_path / "c.mp4").touch()
    entries = [{"prompt": text, "image": None} for text in PROMPTS]
    entries += [{"prompt": "two\nlines", "image": "a b.png"}, {"prompt": "on", "video": str(tmp_path / "c.mp4")}]
    path = tmp_path / "prompts.JSONL"
    path.write_bytes(newline.join(json.dumps(entry, ensure_ascii=False) for entry in entries).encode(encoding))
    shots = read_shots(path)
    assert shots[:-1] == [*map(Shot, PROMPTS), Shot("two\nlines", image=tmp_path / "a b.png")]
    assert shots[-1].arguments == {"prompt": "on", "video": tmp_path / "c.mp4"}
    with pytest.raises(InputError, match="only text is taken here"):
        read_prompts(path)


def test_in_a_plain_file_json_is_prompt_text(tmp_path):
    (tmp_path / "a.txt").write_text(line := '{"prompt": "a fox", "image": "fox.png"}')
    assert read_shots(tmp_path / "a.txt") == [Shot(line)]


def test_keys_that_are_not_read_are_named(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"prompt": "a fox", "img": "fox.png"}')
    with pytest.warns(MagiflowWarning, match="not img"):
        assert read_prompts(tmp_path / "a.jsonl") == ["a fox"]


def test_vbench_lists_are_read_as_they_are(tmp_path):
    (tmp_path / "a fox.jpg").touch()
    entries = [
        {"prompt_en": "a fox, asleep.", "dimension": ["scene"], "auxiliary_info": {"scene": {}}},
        {"prompt_en": "a fox, camera pans left", "dimension": ["camera_motion"], "image_name": "a fox.jpg"},
    ]
    (tmp_path / "full_info.json").write_text(json.dumps(entries, indent=4))
    shots = read_shots(tmp_path / "full_info.json")
    assert shots == [Shot("a fox, asleep."), Shot("a fox, camera pans left", tmp_path / "a fox.jpg")]
    assert vbench_name(shots[0].prompt, 4) == "a fox, asleep.-4.mp4"


@pytest.mark.parametrize(("prompt", "message"), [("../a fox", "cannot name a file"), ("é" * 125, "255 bytes")])
def test_a_prompt_that_cannot_name_a_file_is_refused(prompt, message):
    with pytest.raises(InputError, match=message):
        vbench_name(prompt, 0)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.jsonl", '{"prompt": "a"}\n\na fox', "line 3 is not JSON"),
        ("a.jsonl", '{"text": "a"}', 'line 1 has no "prompt" text'),
        ("a.jsonl", '"a"', 'line 1 has no "prompt" text'),
        ("a.jsonl", '{"prompt": " "}', "line 1: The prompt is blank"),
        ("a.jsonl", '{"prompt": "a", "video": "b.mp4"}', "line 1: the video 'b.mp4' is not a file"),
        ("a.jsonl", '{"prompt": "a", "video": "a.jsonl", "image": "a.jsonl"}', "both an image and a video"),
        ("a.json", '{"prompt": "a"}', "not a VBench list"),
        ("a.json", '[{"prompt_en": "a"}, {"prompt": "b"}]', 'entry 2 has no "prompt_en" text'),
        ("a.json", '[\n{"prompt_en": "a"', "line 2, column 18"),
    ],
)
def test_a_bad_entry_names_its_place(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        read_shots(tmp_path / name)
