"""Estimate memory, work and time for some settings, without loading any weights."""

import argparse
import math
import re
from collections.abc import Sequence
from dataclasses import replace

from inference.cli.options import add_number
from inference.config.overrides import followed_by, key_of
from inference.core.settings import Settings
from inference.errors import require, require_whole
from inference.planning.cards import CARDS, card_named

GIB = 2**30


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", metavar="OVERRIDE", help="generate's, such as model=magi_4.5b_distill")
    parser.add_argument(
        "--card",
        metavar="NAME",
        help=f"estimate the time on one of {', '.join(CARDS)}; with no model=, list the models",
    )
    parser.add_argument("--memory", type=float, metavar="GB", help="the card's memory as it is sold, such as 24")
    parser.add_argument("--host-memory", type=float, metavar="GB", help="the machine's memory, such as 32")
    add_number(parser, "--gpus", 1, "the ranks of parallel=context")
    parser.add_argument("--start", choices=("text", "image", "video"), default="text", help="default: text")
    add_number(parser, "--prompt-tokens", 64, "the prompt's length")


def _check(args: argparse.Namespace, settings: Settings) -> None:
    for name, size in (("--memory", args.memory), ("--host-memory", args.host_memory)):
        require(size is None or 0 < size < math.inf, f"{name} {size} must be a positive number of GB, such as 24.")
    require_whole("--gpus", args.gpus, 1, 1024)
    require_whole("--prompt-tokens", args.prompt_tokens, 1, 10**6)
    require(
        args.gpus == 1 or not settings.parallel["_target_"].endswith(".OneProcess"),
        f"--gpus {args.gpus} needs parallel=context, or only one GPU is used. Add it.",
    )
    require(
        re.fullmatch(r"auto|(cpu|cuda|mps)(:\d+)?", settings.device),
        f"device={settings.device} cannot be planned for. Use auto, cpu, cuda or mps.",
    )
    require(
        (args.memory is None and args.card is None) or settings.device.startswith(("auto", "cuda")),
        f"--memory and --card are a card's, and device={settings.device} uses none. Give --host-memory.",
    )


def settings_from(overrides: Sequence[str], command: str) -> Settings:
    """Return the settings for a command that takes `generate`'s overrides, and no prompt."""
    from inference.config.compose import compose

    for override in overrides:
        require(
            "=" in override or override.startswith("~"),
            f"{override!r} is no override. {command} takes no prompt: write key=value, such as model=nano.",
        )
    return compose(overrides)


def run(args: argparse.Namespace) -> None:
    card = None if args.card is None else card_named(args.card)
    lists_models = card is not None and "model" not in map(key_of, args.overrides)
    # Each model that is listed checks the other overrides for itself.
    shared = [
        one for one in args.overrides if not lists_models or key_of(one) in ("device", "parallel") or "=" not in one
    ]
    settings = settings_from(shared, "plan")
    _check(args, settings)

    import torch

    from inference.job import Job, job_for, on_device
    from inference.parallel.devices import choose_device, why_no_gpu
    from inference.planning.check import Machine, this_machine
    from inference.planning.models import list_models
    from inference.planning.report import describe

    capability = card.capability if card else None
    machine, on_card = None, settings.device.startswith(("auto", "cuda"))
    device = None if on_card else torch.device(settings.device)
    if card or args.memory or args.host_memory:
        gpu = args.memory or (card.gibibytes if card else math.inf)
        machine = Machine(gpu * GIB, (args.host_memory or math.inf) * GIB)
    elif device or not why_no_gpu():
        device = device or choose_device(settings.device)
        machine = this_machine(device)

    def replan(more: Sequence[str]) -> Job:
        overrides = [*args.overrides, *more] if lists_models else followed_by(args.overrides, more)
        job = job_for(settings_from(overrides, "plan") if more else settings, args.start)
        job = replace(job, prompt_rows=args.prompt_tokens, ranks=args.gpus, capability=capability)
        return on_device(job, device) if device else job

    if machine and card and lists_models:
        print(list_models(replan, machine, card))
    else:
        print(describe(replan, machine, card))
