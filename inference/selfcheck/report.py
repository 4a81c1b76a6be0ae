"""Writes the report of `magiflow check`, and shows each line as soon as it is known."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import chain, tee

import torch

from inference.attention.choosing import check_attention, kernel_name
from inference.config.compose import compose, instantiate
from inference.core.settings import Settings
from inference.engine.compiling import Fusion, Runners, choose_runners
from inference.engine.files import Files
from inference.engine.stage_cache import StageCache
from inference.errors import InputError
from inference.job import Job, job_for, on_device
from inference.parallel.single import OneProcess
from inference.planning.check import this_machine
from inference.planning.fitting import fit
from inference.planning.fusing import fuses_decoder
from inference.planning.report import pace_rows, title
from inference.planning.timing import Rates, decoder_traffic, estimate_time
from inference.quant.formats import format_for
from inference.selfcheck.machine import Row, machine_rows, room_rows
from inference.selfcheck.results import Result, attention_result, case_results, linear_result
from inference.selfcheck.speed import measure
from inference.support.units import duration

FASTER = (("vae=tiny",), ("preset=realtime",), ("preset=realtime", "vae=tiny"), ("preset=fast",), ("preset=turbo",))
"""The settings that are tried for real time."""


def _compiled(runners: Runners, obstacles: Sequence[str]) -> str:
    """Say which stages are compiled, or why none is."""
    stages = [name for name, runner in zip(("the DiT", "the decoder"), runners, strict=True) if runner]
    return " and ".join(stages) or ": ".join(["no", *obstacles])


def _result_row(result: Result) -> Row:
    if result.failure:
        return result.name, f"FAILED: {result.failure}"
    return result.name, f"{result.error:.1e}, of at most {result.tolerance:.1e}: {'right' if result.right else 'WRONG'}"


def _time_rows(job: Job, device: torch.device, fusion: Fusion | None, overrides: Sequence[str]) -> Iterable[Row]:
    try:
        speed = measure(job, device, fusion)
    except torch.OutOfMemoryError:
        yield "one layer", "does not fit in the GPU's free memory"
        return
    if speed is None:
        yield "one layer", f"cannot be timed: {job.settings.model.name} has no one-layer form"
        return
    rates, time = speed.rates, estimate_time(job, speed.rates)
    yield "one layer", f"{duration(speed.run_seconds)} for a run of {speed.tokens:,} tokens, on random weights"
    yield "rates", f"{rates.linears / 1e12:.3g} TFLOP/s in linears, {rates.attention / 1e12:.3g} in attention"
    yield "the video", f"about {duration(time.total)}, of which {duration(time.decoding)} decoding"
    for name, value, note in pace_rows(job, rates, this_machine(device)):
        yield name, f"{value}: {note}"
    if job.settings.num_frames / time.total < job.settings.fps:
        yield "real time", _ways_to_real_time(job, rates, device, overrides)


def _ways_to_real_time(job: Job, rates: Rates, device: torch.device, overrides: Sequence[str]) -> str:
    """Return the lossy settings that would make frames as fast as they play, at the rates that were measured."""
    reaching = []
    for more in FASTER:
        try:
            changed = fit(on_device(job_for(compose([*overrides, *more])), device), this_machine(device))
            traffic = decoder_traffic(changed, fuses_decoder(job)) / max(1, decoder_traffic(job, fuses_decoder(job)))
            seconds = estimate_time(changed, rates._replace(decoder_seconds=rates.decoder_seconds * traffic)).total
        except InputError:  # it does not go with this model
            continue
        if (rate := changed.settings.num_frames / seconds) >= changed.settings.fps:
            reaching.append(f"{' '.join(more)} ({rate:.0f} frames a second)")
    return "; ".join(reaching) or "no preset reaches it here at this size"


def check(settings: Settings, show: Callable[[str], object], overrides: Sequence[str] = ()) -> bool:
    """Show the report, and return whether every result is right.

    The check runs on one device, with PyTorch's denoiser, and downloads nothing.
    """

    def section(heading: str, rows: Iterable[Row]) -> None:
        show(heading)
        for name, text in rows:
            show(f"  {name:<16}  {text}")

    device = OneProcess().start(settings)
    job, scheme = fit(on_device(job_for(settings), device), this_machine(device)), format_for(settings)
    job.check()
    show(title(job))
    section("Machine", machine_rows(device))
    attention = instantiate(settings.attention)
    check_attention(attention, job.kv, settings.model.dtype, device)
    Files(settings).check(StageCache())
    obstacles: list[str] = []
    runners = choose_runners(job, device, obstacles.append)
    kernel = kernel_name(attention, device, settings.model.dtype)
    precision = settings.model.dtype + (f", with {scheme.name} linears" if scheme else "")
    section("In use", [("precision", precision), ("attention", kernel), ("compiled", _compiled(runners, obstacles))])
    section("Room", room_rows(job, device))
    kernels = (held(settings, device) for held in (attention_result, linear_result))
    shown, results = tee(chain(kernels, case_results(replace(job.placed, device=str(device)), runners)))
    section("Relative error against known results", map(_result_row, shown))
    if wrong := [result.name for result in results if not result.right]:
        show(f"Not right: {'; '.join(wrong)}. Try attention=sdpa, compile=false or quant=none, and report this.")
        return False
    section("Time, without loading and compiling", _time_rows(job, device, runners.dit, overrides))
    show("Every result is right.")
    return True
