import io
import os
import shlex
import subprocess
import sys

import pytest

from inference.cli.help import EXAMPLES
from inference.cli.main import COMMANDS, _parse, main


@pytest.mark.parametrize("command", dict(COMMANDS))
def test_help_shows_examples_that_parse(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    text = capsys.readouterr().out
    assert ("native, archive, digest, " in text) == ("OVERRIDE" in text)
    for example in EXAMPLES[command]:
        assert f"magiflow {command} {example}".strip() in text
        _parse([command, *shlex.split(example)])


def test_a_closed_pipe_is_silent():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([sys.executable, "-m", "inference", "config"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


def test_a_name_that_the_terminal_cannot_show_is_no_error(tmp_path, monkeypatch):
    terminal = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    monkeypatch.setattr(sys, "stdout", terminal)
    quick = ["num_frames=4", "num_inference_steps=4", "device=cpu"]
    assert main(["generate", "a red circle moves right", "-o", str(tmp_path / "café.mp4"), *quick]) == 0
    assert rb"caf\xe9.mp4: 4 frames" in terminal.buffer.getvalue()
