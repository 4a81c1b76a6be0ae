"""The `magiflow` command. Each subcommand's module has `configure(parser)` and `run(args)`."""

import argparse
import atexit
import gc
import importlib
import io
import os
import sys
import warnings
from collections.abc import Sequence

from inference.cli.help import epilog
from inference.errors import InputError, MagiflowWarning
from inference.support.version import VERSION

COMMANDS = (
    ("generate", "Generate a video from a prompt, with or without an image or a video to continue."),
    ("serve", "Watch a video as it is made, and steer it from a browser."),
    ("plan", "Estimate memory, work and time for some settings, without loading any weights."),
    ("check", "Test this machine's arithmetic with some settings, and predict the video's time."),
    ("download", "Fetch and check every file that some settings need, for use offline."),
    ("sweep", "Measure the quality and cost of many settings, and write a report."),
    ("report", "Build a sweep's page, tables and plots again, without generating."),
    ("compare", "PSNR, SSIM and perceptual metrics of two video files."),
    ("calibrate", "Find the cheapest forecast plan that holds a PSNR."),
    ("quantize", "Write a checkpoint with FP8, INT8 or INT4 linears."),
    ("export", "Write the denoiser as an ONNX graph."),
    ("magi", "Generate with MAGI-1's and FlowCache's own flags and configs."),
    ("config", "Print every setting, as the given overrides resolve it."),
)
OBJECTS_BETWEEN_COLLECTIONS = 50_000
INTERRUPTED, CLOSED_PIPE = 130, 141


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    summaries = dict(COMMANDS)
    parser = argparse.ArgumentParser(
        prog="magiflow",
        description="Generate video chunk by chunk. `magiflow COMMAND --help` has examples.",
        epilog="commands:\n" + "\n".join(f"  {name:<10} {summary}" for name, summary in summaries.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"magiflow {VERSION}")
    parser.add_argument("command", choices=summaries, metavar="COMMAND")
    name = parser.parse_args(arguments[:1]).command
    # A parser of its own, because argparse's subparsers cannot take overrides on both sides of an option.
    command = argparse.ArgumentParser(
        prog=f"magiflow {name}", description=summaries[name], formatter_class=parser.formatter_class
    )
    module = importlib.import_module(f"inference.cli.{name}")
    module.configure(command)
    command.epilog = epilog(name, takes_overrides="OVERRIDE" in command.format_usage())
    command.set_defaults(run=module.run)
    return command.parse_intermixed_args(arguments[1:])


def _show_warning(message: Warning | str, *_: object) -> None:
    print(f"warning: {message}", file=sys.stderr)


def _collect_garbage_less() -> None:
    """Spare this process seconds of searching the million objects that PyTorch and transformers make on import."""
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)  # Python would search them all several times as it exits


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. Without `arguments` it is the process's own, as `magiflow` runs it."""
    if arguments is None:
        _collect_garbage_less()
    args = _parse(sys.argv[1:] if arguments is None else arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a file's name may not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.simplefilter("default", MagiflowWarning)
        warnings.showwarning = _show_warning  # type: ignore[assignment]  # the documented hook; restored on exit
        try:
            args.run(args)
            sys.stdout.flush()
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python's last flush complains
            return CLOSED_PIPE
        except InputError as error:
            print(f"error: {error}", file=sys.stderr)
            return 2
        except KeyboardInterrupt:
            print("interrupted", file=sys.stderr)
            return INTERRUPTED
    return 0
