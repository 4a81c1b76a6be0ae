"""Writes a job's plan as text."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import inf

from inference.job import Job
from inference.planning.advice import options_that_fit
from inference.planning.cards import Card
from inference.planning.check import Machine
from inference.planning.faster import Replan, faster_options, seconds_on
from inference.planning.fitting import fit
from inference.planning.memory import Memory, estimate_memory, unpageable, usable
from inference.planning.timing import Rates, card_rates, estimate_pace, estimate_time, prompt_encoding_seconds
from inference.planning.weights import scheme_name, used_text_encoder, used_vae
from inference.planning.work import Work, count_work
from inference.support.units import duration, gigabytes


def _flops(count: int) -> str:
    units = (1e15, "P"), (1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k"), (1, "")
    scale, unit = next((size, unit) for size, unit in units if count >= size)
    return f"{count / scale:,.1f} {unit}FLOP"


def _row(name: str, value: str, note: str = "") -> str:
    return f"  {name:<22}{value:>14}  {note}".rstrip()


def _work(job: Job, work: Work) -> Iterator[str]:
    yield "Work" if work.runs_exact else "Work, at most: this reuse policy decides from the latents"
    yield _row("chunk runs", f"{work.chunk_runs:,.0f}")
    note = f"{work.attention_flops / work.flops:.0%} attention, for a prompt of {job.prompt_rows} tokens"
    yield _row("DiT", _flops(work.flops), note)
    if encoding := used_vae(job).restyling.flops:
        yield _row("encoding the source", _flops(job.chunks * encoding))


def _memory(job: Job, work: Work, memory: Memory) -> Iterator[str]:
    settings, encoder = job.placed, job.placed.model.text_encoder
    scheme = scheme_name(settings)
    precision = settings.model.dtype if scheme == "none" else scheme
    parked = "in host memory" if job.on_gpu and job.storage.offloads else ""
    text = f"{encoder.get('dtype')} on {encoder.get('device')}" + ("" if encoder.get("keep_loaded") else ", then freed")
    if encoder.get("device") == "cpu" and (footprint := used_text_encoder(job)).stays_mapped:
        text += "; mapped, so it need not fit"
        if footprint.kept:
            text += f", but {'it' if encoder.get('keep_loaded') else 'a session'} holds {gigabytes(footprint.kept)}"
    yield "Memory" + (f", for each of {job.ranks} ranks" if job.ranks > 1 else "")
    yield _row("DiT weights", gigabytes(memory.dit), precision + (", streamed" if settings.offload else ""))
    yield _row("Text encoder", gigabytes(memory.text_encoder), text if memory.text_encoder else "not counted")
    halves = "encoder and decoder" if job.prefix_frames or job.restyles else "the decoder"
    yield _row("VAE weights", gigabytes(memory.vae), halves + ", with its state" * settings.geometry.causal_vae)
    yield _row("K/V, finished chunks", gigabytes(memory.history), parked)
    yield _row("read by one run", f"{work.tokens_read:,} tokens", "of those, for each head")
    yield _row("K/V, kept for reuse", gigabytes(memory.in_flight))
    yield _row("activations", gigabytes(memory.activations), f"runs in a step: up to {work.step_runs:.0f}")
    yield _row("decoding", gigabytes(memory.decoding), "between steps, beside the DiT and its K/V")
    if memory.moved:
        yield _row("moved to the GPU", gigabytes(memory.moved), f"at most, in each of {work.passes:,} steps")
    yield "Peak"
    if job.on_gpu:
        yield _row("GPU", gigabytes(memory.gpu), "a part of the host's" if job.shares_memory else "tensors only")
    yield _row("host", gigabytes(memory.host), "all ranks together" if job.ranks > 1 else "")
    if not job.on_gpu:
        yield _row("of that, unpageable", gigabytes(unpageable(job, memory)), "the rest is views of the DiT's files")


def _effect(same_video: bool) -> str:
    return "same video" if same_video else "changes the video"


def _prompt_delay_rows(job: Job, rates: Rates, machine: Machine) -> Iterator[tuple[str, str, str]]:
    """Yield a new prompt's delay, with everything where a session on this machine would have it."""
    job = replace(job, fitted=fit(replace(job, steerable=True), machine).fitted)
    delay, encoding = estimate_pace(job, rates).prompt_delay_seconds, prompt_encoding_seconds(job, rates)
    if delay is not None:
        on_cpu = job.placed.model.text_encoder.get("device", "cpu") == "cpu"
        where = "on the CPU, by an assumption about its speed" if on_cpu else "on the card"
        yield "a new prompt", duration(delay + encoding), "at most, in a session, until its frames"
        yield "of that, encoding", duration(encoding), where


def pace_rows(job: Job, rates: Rates, machine: Machine) -> list[tuple[str, str, str]]:
    """Return the name, the value and a note for each figure of the job's pace."""
    pace = estimate_pace(job, rates)
    verdict = "real time" if pace.frames_per_second >= job.settings.fps else "slower than real time"
    return [
        ("frames a second", f"{pace.frames_per_second:.3g}", f"{verdict}, which is {job.settings.fps:g}"),
        ("first frame", duration(pace.first_frame_seconds), "after the prompt is encoded"),
        *_prompt_delay_rows(job, rates, machine),
    ]


def _time(job: Job, machine: Machine, card: Card) -> Iterator[str]:
    time = estimate_time(job, card_rates(job, card))
    yield f"Time on the {card.name}: an estimate from its data sheet, not a measurement"
    yield _row("denoising", duration(time.denoising))
    yield _row("encoding and decoding" if job.restyles else "decoding", duration(time.decoding))
    yield _row("in all", duration(time.total), "without loading and compiling")
    yield from (_row(*row) for row in pace_rows(job, card_rates(job, card), machine))


def _faster(job: Job, machine: Machine, card: Card, replan: Replan) -> Iterator[str]:
    options = faster_options(job, card, replan, machine.fits)
    if not options:
        yield "No preset or precision would be faster. Fewer steps or pixels would."
        return
    yield "Faster, by the same estimate:"
    width = max((len(" ".join(option.overrides)) for option in options), default=0)
    for option in options:
        line = f"  {' '.join(option.overrides):<{width}}  {duration(option.seconds):>10}  {_effect(option.same_video)}"
        rate = job.settings.num_frames / option.seconds
        yield f"{line}; real time, at {rate:.0f} frames a second" if rate >= job.settings.fps else line


def _verdict(job: Job, work: Work, machine: Machine, card: Card | None, replan: Replan) -> Iterator[str]:
    limits = [f"a card with {gigabytes(max(0, usable(machine.gpu)))} for tensors"] if 0 < machine.gpu < inf else []
    limits += [f"{gigabytes(machine.host)} of host memory"] if machine.host < inf else []
    room = " and ".join(limits) + (f", with {' '.join(job.fitted)} chosen automatically" if job.fitted else "")
    if machine.fits(estimate_memory(job, work)):
        yield f"It fits {room}."
        yield from _faster(job, machine, card, replan) if card else ()
        return
    options = options_that_fit(job, work, machine.fits)
    remedy = "Add one of:" if options else "Choose a smaller size or model."
    yield f"It does not fit {room}. {remedy}"
    width = max((len(" ".join(option.overrides)) for option in options), default=0)
    for option in options:
        gpu = f"GPU {gigabytes(option.memory.gpu):>8}  " if job.on_gpu else ""
        time = f"{duration(seconds_on(card, replan(option.overrides))):>10}  " if card else ""
        effect = time + _effect(option.same_video)
        yield f"  {' '.join(option.overrides):<{width}}  {gpu}host {gigabytes(option.memory.host):>8}  {effect}"


def title(job: Job) -> str:
    settings = job.settings
    return (
        f"{settings.model.name} on {'GPU' if job.on_gpu else 'CPU'}: {settings.width}x{settings.height}, "
        f"{settings.num_frames:,} frames, {settings.num_inference_steps} steps, "
        f"{job.chunks:,} x {settings.chunk_tokens:,} tokens"
    )


def describe(job_with: Replan, machine: Machine | None, card: Card | None = None) -> str:
    """Describe a job's work and memory.

    Given a machine, the job is fitted to it as a call would be, and this says whether it fits and what would make it.
    Given a card too, it says how long the job takes.
    """

    def replan(overrides: Sequence[str]) -> Job:
        return fit(job_with(overrides), machine) if machine else job_with(overrides)

    job = replan(())
    work = count_work(job)
    lines = [title(job), *_work(job, work), *_memory(job, work, estimate_memory(job, work))]
    lines += _time(job, machine, card) if machine and card else ()
    lines += _verdict(job, work, machine, card, replan) if machine else ()
    return "\n".join(lines)
