"""Time steady chunks of a session in Python, without paying for the chunks that fill its window."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import count, repeat
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from inference.core.denoiser import Denoiser
from inference.core.geometry import Geometry
from inference.core.run import KV, Cache, Heads, Run
from inference.engine.pipeline import Pipeline
from inference.engine.session import Session
from inference.job import Job
from inference.planning.weights import used_vae
from scripts.benchmarks.features.rows import PROMPT, STRENGTH, Row
from scripts.timing import Timer, seconds


class Measured(NamedTuple):
    seconds: float
    flops: float
    tokens_read: int
    """The most tokens of history that a head read."""


def codec_flops(job: Job, decodes: bool) -> int:
    """Return the FLOPs that the VAE spends on one chunk, which a session's stats leave out."""
    vae = used_vae(job)
    return decodes * vae.flops + vae.restyling.flops


class NoAttention:
    """Is given its K/V as the default attention is, and does nothing with them."""

    ignores_order = True

    def __call__(self, queries: Tensor, blocks: Sequence[KV]) -> Tensor:
        return queries


class Filler(Denoiser):
    """Stands in for the layers, and hands the cache random K/V. That stores, packs and evicts as it always does."""

    def __init__(self, real: Any, geometry: Geometry) -> None:
        self._geometry, self._heads = geometry, dict[int, Heads]()
        self._attention = NoAttention() if getattr(real.attention, "ignores_order", False) else None

    def _drawn(self, run: Run) -> Heads:
        """Return K/V as the layers lay them out. Only those that are stored have to be new."""
        g = self._geometry
        tokens = run.latent.shape[1] * g.frame_tokens
        draw = partial(torch.randn, tokens, dtype=getattr(torch, g.dtype), device=run.latent.device)
        if run.route.stores or tokens not in self._heads:
            queries, keys, values = (draw(n, g.head_size).transpose(0, 1) for n in (g.heads, g.kv_heads, g.kv_heads))
            self._heads[tokens] = Heads(queries, keys, values, draw(g.width))
        return self._heads[tokens]

    def __call__(self, runs: Sequence[Run], cache: Cache) -> list[Tensor | None]:
        for layer in range(self._geometry.layers):
            for run in runs:
                cache.attend(layer, run, self._drawn(run), self._attention)
            cache.end_layer(layer)
        return [torch.zeros_like(run.latent) if run.needs_velocity else None for run in runs]


def _fill(session: Session, chunks: int) -> None:
    """Make so many chunks cheaply. The first step is real, since it warms the weights and makes the prompt's K/V."""
    sampler, latents = session.sampler, session.latents()
    real = sampler.denoiser
    if session.frames_wanted:  # a step by itself would not read the source
        next(latents)
    else:
        sampler.advance()
    sampler.denoiser = Filler(real, sampler.geometry)
    while sampler.next_chunk < chunks:
        next(latents)
    sampler.denoiser = real


def _decoded_chunks(session: Session, timer: Timer) -> Iterator[Measured]:
    session.sampler.denoiser = Filler(session.sampler.denoiser, session.sampler.geometry)
    latents = session.latents()
    session.decode(next(latents))  # loads the weights, and is shorter than the others
    for latent in latents:
        yield Measured(seconds(partial(session.decode, latent), timer), codec_flops(session.job, decodes=True), 0)


def in_python(pipe: Pipeline, row: Row, filling_chunks: int, timer: Timer) -> Iterator[Measured]:
    """Make and measure a further chunk at each turn. It includes storing the one before, and is given the row's cue."""
    torch.manual_seed(0)
    frame = np.zeros((pipe.settings.height, pipe.settings.width, 3), np.uint8)
    source: dict[str, Any] = {"video": repeat(frame), "strength": STRENGTH} if row.restyles else {}
    with pipe.session(PROMPT, **source) as session:
        if row.decodes:
            yield from _decoded_chunks(session, timer)
            return
        _fill(session, filling_chunks)
        latents = session.latents()
        for turn in count():
            cue, before = dict(row.cue), session.stats["flops"]
            if "prompt" in cue and turn % 2:  # so that each turn changes it
                cue["prompt"] = PROMPT
            if cue:
                session.set_prompt(**cue)
            taken = seconds(latents.__next__, timer)
            flops = session.stats["flops"] - before + codec_flops(session.job, decodes=False)
            yield Measured(taken, flops, session.stats["kv_tokens_read_peak"])
