"""Refuse a job that cannot fit this machine, and name the remedies when memory runs out all the same."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from math import inf
from typing import NamedTuple

import torch

from inference.errors import InputError, MagiflowWarning
from inference.planning.advice import options_that_fit, savings
from inference.planning.job import Job
from inference.planning.memory import Memory, estimate_memory, usable
from inference.planning.work import Work, count_work
from inference.support.host_memory import host_memory_bytes
from inference.support.units import gigabytes


class Machine(NamedTuple):
    """Bytes in all, since what is free may leave out weights that this process has loaded already."""

    gpu: float
    host: float

    def fits(self, memory: Memory) -> bool:
        return (not memory.gpu or memory.gpu <= usable(self.gpu)) and memory.host <= self.host


def this_machine(device: torch.device) -> Machine:
    """A GPU that is not CUDA's has no limit of its own: its memory counts as the host's."""
    gpu = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else inf
    return Machine(gpu, host_memory_bytes())


def ways_to_fit(job: Job, work: Work, machine: Machine) -> str:
    options = [" ".join(option.overrides) for option in options_that_fit(job, work, machine.fits)]
    ways = f"It fits with one of: {'; '.join(options)}." if options else "Choose a smaller size or model."
    return ways + (" pipe.stream(...) does not hold all the frames." if job.keeps_frames else "")


def check_fits(job: Job, machine: Machine) -> None:
    work = count_work(job)
    memory = estimate_memory(job, work)
    if machine.fits(memory):
        return
    on_host = memory.host > machine.host
    where, needed, has = ("host", memory.host, machine.host) if on_host else ("GPU", memory.gpu, machine.gpu)
    problem = f"These settings need about {gigabytes(needed)} of {where} memory, and there are {gigabytes(has)}"
    ways = ways_to_fit(job, work, machine)
    if needed > has:
        raise InputError(f"{problem}. {ways} `magiflow plan` has the details; check_memory=false tries anyway.")
    warnings.warn(f"{problem}, which leaves little for CUDA itself. {ways}", MagiflowWarning, stacklevel=2)


@contextmanager
def naming_remedies(job: Job) -> Iterator[None]:
    """Turns running out of memory into an `InputError`, whose cause is the original error."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        on_gpu = isinstance(error, torch.OutOfMemoryError) and job.on_gpu
        if not (isinstance(error, MemoryError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)):
            raise
        saved = savings(job, count_work(job), lambda memory: memory.gpu if on_gpu else memory.host)
        remedies = "".join(f"{override} (saves {gigabytes(size)}), " for override, size in saved.items())
        raise InputError(
            f"Out of {'GPU' if on_gpu else 'host'} memory at {job.settings.width}x{job.settings.height}. "
            f"Try {remedies}a smaller height and width, or closing other programs. "
            "`magiflow plan --memory GB` lists what fits."
        ) from error
