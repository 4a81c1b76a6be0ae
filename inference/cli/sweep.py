"""Measure the quality and cost of many settings, and write a report."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from inference.errors import require, require_whole

if TYPE_CHECKING:
    from inference.sweep.grid import Arguments
    from inference.sweep.setting import Case


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="OVERRIDE",
        help="such as reuse=flowcache,forecast seed=0,1,2 hydra/launcher=joblib reference=kv=full",
    )
    cases = parser.add_mutually_exclusive_group(required=True)
    cases.add_argument("--prompts", type=Path, metavar="FILE", help="one prompt a line")
    cases.add_argument("--recall", type=int, metavar="N", help="in place of prompts, N of nano's recall clips")
    parser.add_argument("-o", "--output", type=Path, default=Path("runs/sweep"), help="a folder; default: runs/sweep")
    parser.add_argument(
        "--metric",
        action="append",
        default=[],
        metavar="MODULE.FUNCTION",
        help="a further column, from function(frames, reference, prompt); can be repeated",
    )
    parser.add_argument("--no-baselines", action="store_true", help="do not add fewer steps, kv=native or a window")
    parser.add_argument(
        "--objective",
        action="append",
        metavar="COLUMN",
        help="the mean that a searching hydra/sweeper is given; default: psnr; can be repeated",
    )


def _arguments_and_cases(args: argparse.Namespace) -> tuple["Arguments", list["Case"]]:
    from inference.media.prompts import read_prompts
    from inference.sweep.grid import MAX_VIDEOS, Arguments
    from inference.sweep.runner import require_size
    from inference.sweep.setting import Case

    subjects: list[tuple[str, int | None]]
    if args.recall is None:
        arguments = Arguments.split(args.overrides)
        subjects = [(prompt, None) for prompt in dict.fromkeys(read_prompts(args.prompts))]
    else:
        from inference.nano.recall import RECALL_OVERRIDES
        from inference.nano.scenes import CHUNK_FRAMES, CURTAIN_CAPTION

        require_whole("--recall", args.recall, 1, MAX_VIDEOS)
        arguments = Arguments.split([*RECALL_OVERRIDES, f"num_frames={CHUNK_FRAMES}", *args.overrides])
        subjects = [(CURTAIN_CAPTION, clip) for clip in range(args.recall)]
    require_size(len(subjects) * len(arguments.seeds))
    return arguments, [Case(prompt, seed, clip) for prompt, clip in subjects for seed in arguments.seeds]


def run(args: argparse.Namespace) -> None:
    from inference.sweep.folder import REPORT, Folder
    from inference.sweep.runner import Sweep

    arguments, cases = _arguments_and_cases(args)
    folder, metrics = Folder(args.output.absolute()), tuple(dict.fromkeys(args.metric))
    sweep = Sweep(folder, arguments, cases, metrics, not args.no_baselines, args.objective or ["psnr"])
    try:
        sweep.run()
    finally:  # after an interruption too
        if any(folder.results(entry) for entry in sweep.entries):
            from inference.sweep.report import write_outputs

            print(write_outputs(folder), args.output / REPORT, sep="\n\n")
    failures = sweep.failures()
    require(
        not failures,
        f"{len(failures)} of {len(sweep.entries) * len(cases)} videos failed, and the report lists them. Repeat the "
        f"command to retry only those. The first: {failures[0]['error'] if failures else ''}",
    )
