"""The three stages as one video uses them. The weights are shared, and all else is this video's own."""

import copy
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from inference.config.compose import instantiate
from inference.core.components import require_finite
from inference.core.denoiser import Denoiser
from inference.core.dit import LayeredDiT
from inference.core.family import Inputs, Noise
from inference.core.script import Script
from inference.engine.compiling import choose_runners, compiles_whole_passes
from inference.engine.decoding import Decoder
from inference.engine.meter import Meter
from inference.engine.source import Source
from inference.engine.weights import Weights
from inference.errors import require
from inference.job import Job


class Stages:
    """Encodes one video's inputs, and gives it its own views of the DiT and the VAE."""

    def __init__(self, weights: Weights, job: Job) -> None:
        self.weights, self.job, self.device = weights, job, weights.device
        weights.place(job)
        self._files = weights.files(job)
        self.fingerprints = weights.fingerprints(job, self._files)
        self._runners = choose_runners(job, self.device)
        self._has_checked_text_encoder = job.encodes_text or "text_encoder" in weights.objects
        self._checking = threading.Lock()

    @contextmanager
    def in_use(self) -> Iterator[Meter]:
        """Enclose a session's life, and give it its meter. One that can be steered keeps a text encoder that loads."""
        holders = self.weights.cache.holders
        meter = Meter(self.device, is_alone=not any(isinstance(holder, Meter) for holder in list(holders)))
        holders[meter] = self.job
        with self.weights.text_encoder.kept_loaded() if self.job.steerable else nullcontext():
            yield meter
        holders.pop(meter, None)

    def _encoded(self, pixels: NDArray[np.uint8] | None) -> Tensor | None:
        if pixels is None:
            return None
        latents = self.weights.vae.encode(torch.tensor(pixels, device=self.device))
        require_finite("VAE", latents)
        return latents

    def _prefix(self) -> Tensor | None:
        given = self.job.given
        if given.prefix_latents is not None:
            return given.prefix_latents[0].to(self.device, torch.float32)
        return self._encoded(given.pixels)

    def _noise(self) -> Noise:
        settings, given = self.job.settings, self.job.given
        geometry, noised = settings.geometry, given.noised_chunks(settings)
        whole = None
        if given.latents is not None:
            whole = given.latents[0]
        elif settings.whole_noise:  # in one call on the device, as upstream draws it
            generator = torch.Generator(self.device).manual_seed(settings.seed)
            shape = geometry.latent_shape(given.noised_frames(settings))
            whole = torch.randn(shape, generator=generator, device=self.device)
        shape = geometry.latent_shape(geometry.chunk_frames)
        return Noise(settings.seed, shape, self.device, whole, noised.start, geometry.overlap_frames or 0)

    def inputs(self, rows: Mapping[str, Tensor] | None = None) -> Inputs:
        """Encode the call's image or clip, and its prompts unless their `rows` are given."""
        job, given = self.job, self.job.given
        rows = rows or dict(zip(job.texts, self.weights.encode(job.texts, job.settings), strict=True))
        directions = (one.encoded(rows) for one in job.directions)
        negative = None if given.negative is None else rows[given.negative]
        if given.negative_prompt_embeds is not None:
            negative = given.negative_prompt_embeds[0]
        script, strength = Script(directions, job.origin), job.settings.strength or 1.0
        last_image = self._encoded(given.last_pixels)
        return Inputs(script, self._noise(), self._prefix(), given.renoise, negative, strength, last_image)

    def source(self) -> Source | None:
        """Return a reader of the footage that is restyled, if there is any."""
        footage, geometry = self.job.given.footage, self.job.settings.geometry
        if footage is None:
            return None
        return Source(footage, self.weights.vae.stream_encoder(self.device), geometry, self.device)

    def encode_live(self, cleaned: str) -> Tensor:
        """Encode a prompt that is given while the video is made. The first may have to fetch the text encoder."""
        with self._checking:
            if not self._has_checked_text_encoder:
                with_text = replace(self.job, encodes_text=True, denoiser_loaded=True)
                self.weights.check_memory(with_text)
                self.fingerprints = self.fingerprints | self.weights.fingerprints(with_text)
                self._has_checked_text_encoder = True
        return self.weights.encode([cleaned], self.job.settings)[0]

    def denoiser(self) -> Denoiser:
        """Return the denoiser, with an attention that has seen no other video."""
        objects, denoiser = self.weights.objects, self.weights.denoiser(self._files)
        if "attention" in objects:
            require(
                isinstance(denoiser, LayeredDiT),
                "This denoiser chooses its own attention. Leave out attention=, or use denoiser=torch.",
            )
        if isinstance(denoiser, LayeredDiT) and ("denoiser" not in objects or "attention" in objects):
            given = objects.get("attention")
            attention = instantiate(self.job.settings.attention) if given is None else copy.deepcopy(given)
            denoiser = denoiser.configured(attention, self._runners.dit)
            if self._runners.dit and given is None and compiles_whole_passes(self.job):
                denoiser = denoiser.with_whole_passes(self._runners.dit)
        return self.weights.parallel.share_denoiser(denoiser)

    @property
    def decoding_stream(self) -> Any:
        """The stream on which the pipeline's videos are decoded. They share one, since forks share tensors."""
        stream = partial(torch.cuda.Stream, self.device) if self.device.type == "cuda" else torch.cpu.Stream
        return self.weights.cache.get("decoding stream", self.device, stream)

    def decoder(self) -> Decoder:
        return Decoder(self.job, self.weights.vae, self._runners.decoder)
