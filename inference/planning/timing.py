"""Estimates a job's time from its work and a device's rates, which a data sheet gives or `check` measures."""

from dataclasses import replace
from math import inf
from types import MappingProxyType
from typing import NamedTuple

import torch

from inference.job import Job
from inference.kernels.products import AMPERE
from inference.planning.cards import Card
from inference.planning.fusing import fuses_decoder, fuses_dit
from inference.planning.memory import estimate_memory
from inference.planning.weights import scheme_name, text_footprint, used_vae
from inference.planning.work import Work, count_first_chunk, count_work

PRODUCT_SHARE, ATTENTION_SHARE, TRAFFIC_SHARE = 0.7, 0.55, 0.75
"""The shares of a data sheet's rates that are reached. These are assumptions, not measurements."""
TRAFFIC = MappingProxyType({"none": (5.0, 1.7), "fp8": (8.6, 1.6), "int8": (18.1, 2.2), "int4": (8.2, 2.0)})
"""The bytes that a layer moves outside its products and attention, eager and compiled.

Each is a multiple of the bytes of its linears' inputs and outputs. `scripts/benchmarks/traffic.py` counts them.
"""
THROUGH_FP16 = 7.5
"""The amount that converting adds to that ratio on a card without bf16, where nothing is compiled."""
HOST_SECONDS = 0.0007
"""An allowance for the host's time to launch one run of one layer. `scripts/benchmarks/host.py` times 30."""
GATHER_RATE = 5e9
"""An allowance for the bytes a second that the host gathers for `kv=archive`. One Zen 5 core does a little more."""
WIDENED_FP8 = 1.0
"""An allowance for widening FP8's weights and inputs, on a card without FP8 units."""
TEXT_LAYERS_SHARE = 0.82
"""The share of a text encoder's weights that a prompt goes through. It is umT5's: the rest is its embedding."""
CPU_RATE, CPU_BANDWIDTH = 0.5e12, 20e9
"""The FLOP/s and the bytes a second that are assumed of the CPU that encodes a prompt, which has about eight cores."""


class Rates(NamedTuple):
    """The speed of a device at each kind of work."""

    linears: float
    """The FLOP/s of the DiT's products."""
    attention: float
    """The FLOP/s of attention."""
    decoder: float
    """The FLOP/s of the VAE's products."""
    token_seconds: float
    """The seconds that each token spends outside the products and attention."""
    link: float = inf
    """The bytes a second that can be fetched from host memory."""
    decoder_seconds: float = 0
    """The seconds that decoding a chunk spends outside its products."""
    host_seconds: float = 0
    """The time that the host takes to launch one run of one layer on a GPU."""
    bandwidth: float = inf
    """The bytes a second that the device reads from its own memory."""


class Time(NamedTuple):
    """A video's seconds, without loading, compiling and encoding the inputs."""

    denoising: float
    decoding: float

    @property
    def total(self) -> float:
        return self.denoising + self.decoding


class Pace(NamedTuple):
    """The figures that matter to someone who watches a video as it is made."""

    frames_per_second: float
    first_frame_seconds: float
    prompt_delay_seconds: float | None
    """The longest wait from a new prompt's rows to its first frame, or None if the model takes no new prompt."""


def decoder_traffic(job: Job, compiled: bool) -> int:
    """Return the bytes that decoding a chunk moves outside its products."""
    vae = used_vae(job)
    return vae.traffic if compiled else vae.traffic + vae.spared_by_fusing


def _denoising_seconds(job: Job, work: Work, rates: Rates) -> float:
    """Ranks are taken to share the work evenly. The device, the host and offloading all go on at once."""
    computing = (work.flops - work.attention_flops) / rates.linears + work.attention_flops / rates.attention
    computing += work.chunk_runs * job.settings.chunk_tokens * rates.token_seconds
    fetching = work.passes * estimate_memory(job, work).moved / rates.link
    launching = work.chunk_runs * job.settings.geometry.layers * rates.host_seconds
    gathered = work.chunk_runs * job.storage.bytes_gathered(work.history_chunks) / job.ranks  # this overlaps nothing
    return max(computing / job.ranks, fetching, launching) + gathered / GATHER_RATE + gathered / rates.link


def _chunk_decoding_seconds(job: Job, rates: Rates) -> float:
    """A source's encoding counts too, and every rank does all of that."""
    vae = used_vae(job)
    products = (vae.flops - vae.attention_flops) / rates.decoder + vae.attention_flops / rates.attention
    return (products + rates.decoder_seconds) / job.ranks + vae.restyling.flops / rates.decoder


def estimate_time(job: Job, rates: Rates) -> Time:
    decoded = job.chunks - (0 if job.settings.geometry.causal_vae else job.schedule.prefix_chunks)
    return Time(_denoising_seconds(job, count_work(job), rates), decoded * _chunk_decoding_seconds(job, rates))


def estimate_pace(job: Job, rates: Rates) -> Pace:
    """A new prompt waits for the next chunk to enter, for any refresh, and for that chunk's steps and decoding."""
    schedule, time, decoding = job.schedule, estimate_time(job, rates), _chunk_decoding_seconds(job, rates)
    first_frame = _denoising_seconds(job, count_first_chunk(job), rates) + decoding
    delay = None
    if job.settings.family.steerable:
        refresh = _denoising_seconds(job, count_work(replace(job, steerable=True)), rates) - time.denoising
        a_chunk = time.total / (job.chunks - schedule.prefix_chunks)
        delay = (1 + schedule.window) * a_chunk + max(0, refresh)
    return Pace(job.settings.num_frames / time.total, first_frame, delay)


def prompt_encoding_seconds(job: Job, rates: Rates) -> float:
    """Return the time that a loaded text encoder takes for a prompt: it reads its layers once, and multiplies."""
    encoder = job.placed.model.text_encoder
    layers = TEXT_LAYERS_SHARE * text_footprint(job.placed).weights
    flops = 2 * job.prompt_rows * layers / getattr(torch, encoder.get("dtype", "float32")).itemsize
    if encoder.get("device", "cpu") == "cpu":
        return layers / CPU_BANDWIDTH + flops / CPU_RATE
    return layers / rates.bandwidth + flops / rates.decoder


def _linear_bytes(job: Job) -> int:
    """Return the bytes of a token's inputs to all the large linears, and of their outputs."""
    layout, geometry = job.settings.family.layout, job.settings.geometry
    fused = layout.fused([0]) if layout else ()
    values = sum(parts[0].inputs + sum(part.outputs for part in parts) for parts in fused)
    return values * geometry.layers * geometry.itemsize


def card_rates(job: Job, card: Card) -> Rates:
    """Return the rates that the card should reach on this job, by its data sheet."""
    settings = job.settings
    name, bf16 = scheme_name(settings), settings.model.dtype == "bfloat16"
    plain = card.half if bf16 else card.fp32
    products = {"fp8": card.fp8 or plain, "int8": card.int8}.get(name, plain)
    decoder = card.fp32 if settings.coder("vae").get("dtype") == "float32" else card.half
    compiles, bandwidth = card.capability[0] >= AMPERE or not bf16, card.memory_rate * 1e9 * TRAFFIC_SHARE
    traffic = TRAFFIC[name][compiles and fuses_dit(job)] + THROUGH_FP16 * (not compiles and name != "int8")
    traffic += WIDENED_FP8 * (name == "fp8" and not card.fp8)
    return Rates(
        linears=products * 1e12 * PRODUCT_SHARE,
        attention=plain * 1e12 * ATTENTION_SHARE,
        decoder=decoder * 1e12 * PRODUCT_SHARE,
        token_seconds=_linear_bytes(job) * traffic / bandwidth,
        link=card.link_rate * 1e9 * TRAFFIC_SHARE,
        decoder_seconds=decoder_traffic(job, compiles and fuses_decoder(job)) / bandwidth,
        host_seconds=HOST_SECONDS,
        bandwidth=bandwidth,
    )
