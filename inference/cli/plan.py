"""Estimate memory and work for some settings, without loading any weights."""

import argparse
import math

from inference.core.settings import Settings
from inference.errors import require, require_whole

GIB = 2**30


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", metavar="OVERRIDE", help="generate's, such as model=magi_4.5b_distill")
    parser.add_argument("--memory", type=float, metavar="GB", help="the card's memory as it is sold, such as 24")
    parser.add_argument("--host-memory", type=float, metavar="GB", help="the machine's memory, such as 32")
    parser.add_argument("--gpus", type=int, default=1, metavar="N", help="the ranks of parallel=context")
    parser.add_argument("--start", choices=("text", "image", "video"), default="text", help="default: text")
    parser.add_argument("--prompt-tokens", type=int, default=64, metavar="N", help="default: 64")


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
        args.memory is None or settings.device != "cpu",
        "--memory is a card's, and device=cpu uses none. Give --host-memory.",
    )


def run(args: argparse.Namespace) -> None:
    from inference.config.compose import compose, instantiate

    for override in args.overrides:
        require("=" in override or override.startswith("~"), f"{override!r} is no override. plan takes no prompt.")
    settings = compose(args.overrides)
    _check(args, settings)

    import torch

    from inference.planning.check import Machine, this_machine
    from inference.planning.job import Job
    from inference.planning.report import describe

    prefix = {
        "text": 0,
        "image": 1,
        "video": settings.geometry.latent_frames(settings.family.usable_prefix(settings.prefix_frames)),
    }[args.start]
    on_gpu = settings.device != "cpu"
    job = Job(
        settings,
        instantiate(settings.reuse),
        instantiate(settings.kv),
        chunks=settings.chunks_from(prefix if args.start == "video" else 0),
        prefix=prefix,
        prompt_rows=args.prompt_tokens,
        uses_vae=True,
        on_gpu=on_gpu,
        ranks=args.gpus,
    )
    machine: Machine | None = None
    if args.memory or args.host_memory:
        machine = Machine((args.memory or math.inf) * GIB, (args.host_memory or math.inf) * GIB)
    elif not on_gpu or torch.cuda.is_available():
        machine = this_machine(torch.device("cuda" if on_gpu else "cpu"))
    print(describe(job, machine))
