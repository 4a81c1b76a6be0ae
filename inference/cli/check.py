"""Does this machine compute these settings rightly, and how long will the video take?"""

import argparse
from functools import partial

from inference.cli.plan import settings_from

WRONG_RESULT = 1


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", metavar="OVERRIDE", help="generate's, such as model=magi_4.5b_distill")


def run(args: argparse.Namespace) -> None:
    settings = settings_from(args.overrides, "check")

    from inference.selfcheck.report import check

    if not check(settings, partial(print, flush=True), args.overrides):
        raise SystemExit(WRONG_RESULT)
