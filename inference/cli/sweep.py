"""Measure the quality and cost of many settings, and write a report."""

import argparse
import sys
from dataclasses import replace
from pathlib import Path

from inference.cli.options import add_number, add_repeatable
from inference.config.compose import compose
from inference.config.overrides import key_of
from inference.errors import require, require_whole
from inference.evaluation.named import NAMES
from inference.media.prompts import vbench_name
from inference.migrations.sweeps import recall_lengths
from inference.sweep.cases import read_cases, with_own_seeds
from inference.sweep.folder import Folder
from inference.sweep.grid import MAX_VIDEOS, SEARCH_PATH, Arguments, expand
from inference.sweep.runner import Sweep, require_size
from inference.sweep.setting import Case
from inference.sweep.worlds import recall_world

LONGEST_HIDING = 60


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="OVERRIDE",
        help="such as reuse=flowcache,forecast kv.budget=1,2 hydra/launcher=joblib reference=none",
    )
    parser.add_argument(
        "--prompts",
        type=Path,
        metavar="FILE",
        help="one prompt a line; or .jsonl, with images, clips or timed prompts; or VBench's .json",
    )
    parser.add_argument("--recall", type=int, metavar="N", help="N clips of a built-in model's memory test")
    parser.add_argument(
        "--hidden",
        type=float,
        metavar="SECONDS",
        help=f"how long the clips' shapes stay hidden, up to {LONGEST_HIDING}; default: as in the model's training",
    )
    parser.add_argument("--cluttered", action="store_true", help="strew the clips' ground with bright patches")
    add_number(parser, "--first-seed", 0, "the number from which the prompts' own seeds and the clips are counted")
    add_number(parser, "--takes", 1, "videos for each prompt, each of its own noise")
    add_number(parser, "--timed", 5, "videos of each setting timed in turn with the reference; 0 saves that work")
    parser.add_argument("-o", "--output", type=Path, default=Path("runs/sweep"), help="a folder; default: runs/sweep")
    add_repeatable(
        parser,
        "--metric",
        f"a further column: {', '.join(NAMES)}, or module.function(frames, reference, prompt)",
        metavar="NAME",
    )
    parser.add_argument("--vbench", action="store_true", help="also put the videos in FOLDER/vbench, named for VBench")
    parser.add_argument("--no-baselines", action="store_true", help="do not add fewer steps, kv=native or a window")
    add_repeatable(
        parser, "--objective", "the mean that a searching hydra/sweeper is given; default: psnr", metavar="COLUMN"
    )


def _recall_clips(args: argparse.Namespace) -> list[Case]:

    if args.recall is None:
        require(args.hidden is None, "--hidden is for recall clips. Add --recall N.")
        require(not args.cluttered, "--cluttered is for recall clips. Add --recall N.")
        return []
    require_whole("--recall", args.recall, 1, MAX_VIDEOS)
    require(
        args.hidden is None or 0 < args.hidden <= LONGEST_HIDING,
        f"--hidden {args.hidden} must be above 0 and at most {LONGEST_HIDING} seconds.",
    )
    choices = [item for item in args.overrides if key_of(item) in ("model", "model.name", SEARCH_PATH)]
    world = recall_world(compose(expand(choices)[0]).model.name)
    world.recall_clip(0, args.hidden, args.cluttered)  # which refuses what the world does not have
    first = Case(world.recall_caption, 0, args.first_seed, hidden_seconds=args.hidden, cluttered=args.cluttered)
    return [replace(first, clip=args.first_seed + clip) for clip in range(args.recall)]


def _takes(args: argparse.Namespace, seeds: tuple[int, ...], folder: Folder) -> list[list[Case]]:
    """Return all the prompts and recall clips, once for each of their seeds."""

    require(
        args.prompts or args.recall is not None, "There is nothing to make. Give --prompts FILE, --recall N or both."
    )
    require_whole("--first-seed", args.first_seed, 0, 10**9)
    require_whole("--takes", args.takes, 1, MAX_VIDEOS)
    require(not seeds or args.takes == 1, "seed= and --takes both say how many videos a prompt has. Give one of them.")
    cases, count = [*(read_cases(args.prompts) if args.prompts else ()), *_recall_clips(args)], len(seeds) or args.takes
    require_size(len(cases) * count)
    for case in cases if args.vbench else ():
        vbench_name(case.name or case.prompt, count - 1)
    if seeds:
        return [[replace(case, seed=seed) for case in cases] for seed in seeds]
    return with_own_seeds(cases, count, folder, args.first_seed)


def run(args: argparse.Namespace) -> None:

    require_whole("--timed", args.timed, 0, MAX_VIDEOS)
    folder, metrics = Folder(args.output.absolute()), tuple(dict.fromkeys(args.metric))
    folder.check()
    lengths = () if args.prompts else recall_lengths(folder.entries(), folder.results)
    arguments = Arguments.split([*lengths, *args.overrides])
    takes = _takes(args, arguments.seeds, folder)
    sweep = Sweep(folder, arguments, takes, metrics, not args.no_baselines, args.objective, args.timed)
    try:
        sweep.run()
    finally:  # after an interruption too
        if any(folder.results(entry) for entry in sweep.entries):
            from inference.cli.report import publish
            from inference.sweep.report.section import Choice

            publish(args.output, Choice(), args.vbench)
    failures = sweep.failures()
    if trace := next(filter(None, (failure.get("traceback") for failure in failures)), None):
        print(trace, end="", file=sys.stderr)
    require(
        not failures,
        f"{len(failures)} of {len(sweep.entries) * len(sweep.cases)} videos failed, and the report lists them. "
        f"Repeat the command to retry only those. The first: {failures[0]['error'] if failures else ''}",
    )
