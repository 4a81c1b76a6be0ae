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
    assert ("native, digest, full, " in text) == ("OVERRIDE" in text)
    for example in EXAMPLES[command]:
        assert f"magiflow {command} {example}".strip() in text
        _parse([command, *shlex.split(example)])


def test_a_closed_pipe_is_silent():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([sys.executable, "-m", "inference", "config"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")
