"""Print every setting, as the given overrides resolve it."""

import argparse


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", metavar="OVERRIDE", help="such as model=magi_4.5b_distill")


def run(args: argparse.Namespace) -> None:
    from dataclasses import asdict

    import yaml

    from inference.config.compose import compose

    print(yaml.safe_dump(asdict(compose(args.overrides)), sort_keys=False, default_flow_style=None), end="")
