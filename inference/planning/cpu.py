"""The warning that a large model is about to run on the CPU."""

import timeit
import warnings
from functools import partial

import torch

from inference.errors import MagiflowWarning
from inference.parallel.devices import why_no_gpu
from inference.planning.job import Job
from inference.planning.weights import dit_bytes
from inference.planning.work import count_work
from inference.support.units import duration

LARGE_BYTES = 500_000_000
SIDE = 512


def product_rate() -> float:
    """FLOP/s of a small matrix product, in the better of fp32 and bf16. No model does better."""
    squares = (torch.ones(SIDE, SIDE, dtype=dtype) for dtype in (torch.float32, torch.bfloat16))
    return 2 * SIDE**3 / min(min(timeit.repeat(partial(x.mm, x), number=1, repeat=3)) for x in squares)


def warn_of_cpu(job: Job) -> None:
    """Only if the CPU was not asked for."""
    settings = job.settings
    if job.on_gpu or settings.device != "auto" or job.denoiser_loaded or dit_bytes(settings).total < LARGE_BYTES:
        return
    seconds = count_work(job).flops / job.ranks / product_rate()
    warnings.warn(
        f"{settings.model.name} will run on the CPU and take about {duration(seconds)} or more, because no GPU is "
        f"usable: {why_no_gpu()}. `magiflow check` has the details, and device=cpu silences this.",
        MagiflowWarning,
        stacklevel=2,
    )
