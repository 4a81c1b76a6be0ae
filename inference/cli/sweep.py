"""Measure the quality and cost of many settings, and write a report."""

import argparse
import hashlib
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from inference.errors import InputError, require, require_whole
from inference.evaluation.named import NAMES
from inference.media.prompts import Shot, read_shots, vbench_name

if TYPE_CHECKING:
    from inference.sweep.grid import Arguments
    from inference.sweep.setting import Case


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="OVERRIDE",
        help="such as reuse=flowcache,forecast seed=0,1,2 hydra/launcher=joblib reference=none",
    )
    cases = parser.add_mutually_exclusive_group(required=True)
    cases.add_argument(
        "--prompts",
        type=Path,
        metavar="FILE",
        help="one prompt a line; or .jsonl, with images, clips or timed prompts; or VBench's .json",
    )
    cases.add_argument(
        "--recall", type=int, metavar="N", help="in place of prompts, N recall clips, on a built-in model"
    )
    parser.add_argument("-o", "--output", type=Path, default=Path("runs/sweep"), help="a folder; default: runs/sweep")
    parser.add_argument(
        "--metric",
        action="append",
        default=[],
        metavar="NAME",
        help=f"a further column: {', '.join(NAMES)}, or module.function(frames, reference, prompt); can be repeated",
    )
    parser.add_argument("--vbench", action="store_true", help="also put the videos in FOLDER/vbench, named for VBench")
    parser.add_argument("--no-baselines", action="store_true", help="do not add fewer steps, kv=native or a window")
    parser.add_argument(
        "--objective",
        action="append",
        metavar="COLUMN",
        help="the mean that a searching hydra/sweeper is given; default: psnr; can be repeated",
    )


def _case(shot: Shot) -> "Case":
    from inference.sweep.setting import Case

    case = Case(shot.prompt, 0, changes=shot.changes, turns=shot.turns)
    if (path := shot.image or shot.video) is None:
        return case
    try:
        with path.open("rb") as file:
            content = hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check its permissions.") from error
    image, video = (str(path), None) if shot.image else (None, str(path))
    return replace(case, image=image, video=video, content=content)


def _arguments_and_cases(args: argparse.Namespace) -> tuple["Arguments", list["Case"]]:
    from inference.config.compose import compose
    from inference.sweep.grid import MAX_VIDEOS, SEARCH_PATH, Arguments, expand
    from inference.sweep.runner import require_size
    from inference.sweep.setting import Case, key_of
    from inference.sweep.worlds import recall_world

    if args.recall is None:
        arguments = Arguments.split(args.overrides)
        subjects = list({case.id: case for case in map(_case, dict.fromkeys(read_shots(args.prompts)))}.values())
    else:
        require_whole("--recall", args.recall, 1, MAX_VIDEOS)
        choices = [item for item in args.overrides if key_of(item) in ("model", "model.name", SEARCH_PATH)]
        world = recall_world(compose(expand(choices)[0]).model.name)
        arguments = Arguments.split([*world.recall_overrides, *args.overrides])
        subjects = [Case(world.recall_caption, 0, clip) for clip in range(args.recall)]
    require_size(len(subjects) * len(arguments.seeds))
    for subject in subjects if args.vbench else ():
        vbench_name(subject.prompt, len(arguments.seeds) - 1)
    return arguments, [replace(subject, seed=seed) for subject in subjects for seed in arguments.seeds]


def run(args: argparse.Namespace) -> None:
    from inference.sweep.folder import Folder
    from inference.sweep.runner import Sweep

    arguments, cases = _arguments_and_cases(args)
    folder, metrics = Folder(args.output.absolute()), tuple(dict.fromkeys(args.metric))
    sweep = Sweep(folder, arguments, cases, metrics, not args.no_baselines, args.objective or ())
    try:
        sweep.run()
    finally:  # after an interruption too
        if any(folder.results(entry) for entry in sweep.entries):
            from inference.cli.report import publish
            from inference.sweep.report.section import Choice

            publish(args.output, Choice(), args.vbench)
    failures = sweep.failures()
    require(
        not failures,
        f"{len(failures)} of {len(sweep.entries) * len(cases)} videos failed, and the report lists them. Repeat the "
        f"command to retry only those. The first: {failures[0]['error'] if failures else ''}",
    )
