import pytest

from inference.errors import InputError
from inference.media.prompts import MAX_PROMPT_CHARS, Cue, check_prompt, read_cues, read_prompts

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
