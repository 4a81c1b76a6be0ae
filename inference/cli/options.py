"""Kinds of option that several commands have."""

import argparse
from typing import Any


def add_number(parser: argparse.ArgumentParser, flag: str, default: int, meaning: str) -> None:
    """Add an option that takes a whole number. Its help names the default."""
    parser.add_argument(flag, type=int, default=default, metavar="N", help=f"{meaning}; default: {default}")


def add_repeatable(parser: argparse.ArgumentParser, flag: str, meaning: str, **options: Any) -> None:
    """Add an option that may be given several times. Its value is the list of all that was given."""
    parser.add_argument(flag, action="append", default=[], help=f"{meaning}; can be repeated", **options)
