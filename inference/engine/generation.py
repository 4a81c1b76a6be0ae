"""One call in progress: it steps the sampler, shows progress, decodes finished chunks and keeps the stats."""

import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import psutil
import torch
from numpy.typing import NDArray
from torch import Tensor
from tqdm.auto import tqdm

from inference.core.coders import VideoCodec, decoding_stream
from inference.engine.callback import StepEnd
from inference.engine.loop import Sampler
from inference.engine.record import make_record
from inference.engine.request import Request
from inference.engine.resume import ResumeFolder
from inference.errors import require
from inference.planning.check import naming_remedies
from inference.planning.job import Job


@dataclass(eq=False)
class Generation:
    request: Request
    job: Job
    sampler: Sampler
    vae: VideoCodec
    objects: Mapping[str, object]
    """The components that were given as objects, for the record."""
    weights: Mapping[str, str]
    """A fingerprint of each stage's files."""
    shows_progress: bool
    resume: ResumeFolder | None = None
    step_end: StepEnd | None = None

    def __post_init__(self) -> None:
        self._device = self.sampler.noise.device
        self._frames_left = self.request.settings.num_frames
        self._geometry, self._decode = self.request.settings.geometry, decoding_stream(self.vae)
        # A causal VAE's latents mean nothing without those before them, so a clip's are kept and decoded too.
        self._first_latent = 0 if self._geometry.causal_vae else self.request.first_returned
        self._frames_to_drop = self._geometry.pixel_frames(self.request.first_returned - self._first_latent)
        self._seconds = 0.0
        self._first_frame_seconds: float | None = None
        self._peak_memory = 0
        if self._device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self._device)

    def _account(self, started: float) -> None:
        """Called once a chunk, so that the steps between never wait for the device."""
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
            memory = torch.cuda.max_memory_allocated(self._device)
        else:
            memory = psutil.Process().memory_info().rss
        self._peak_memory = max(self._peak_memory, memory)
        self._seconds += time.perf_counter() - started

    def _require_finite(self, chunk: int, latent: Tensor) -> None:
        model = self.request.settings.model
        require(
            latent.isfinite().all(),
            f"Chunk {chunk} came out as NaN or infinity. Most likely the weights at {model.weights} are damaged: "
            "download them again. If not, try without the settings and methods that differ from the default.",
        )

    def _returned(self, chunk: int, latent: Tensor) -> Tensor:
        return latent[:, max(0, self._first_latent - chunk * latent.shape[1]) :]

    def latents(self) -> Iterator[Tensor]:
        """Each finished chunk's latents, less the frames of a video prefix unless the VAE is causal."""
        sampler, schedule = self.sampler, self.sampler.schedule
        if self._first_latent == 0:
            yield from (given for chunk in range(schedule.prefix_chunks) if (given := sampler.given(chunk)) is not None)
        if self.resume is not None:
            for chunk, latent in self.resume.restore(sampler):
                yield self._returned(chunk, latent)
        total = (schedule.chunks - schedule.prefix_chunks) * schedule.steps
        done = sum(len(schedule.in_flight(step)) for step in range(sampler.step))
        with tqdm(total=total, initial=done, unit="step", smoothing=0, disable=not self.shows_progress) as bar:
            started = time.perf_counter()
            while not (sampler.done or (self.step_end and self.step_end.interrupted)):
                moved = len(schedule.in_flight(sampler.step))
                with naming_remedies(self.job):
                    finished = sampler.advance(self.step_end)
                bar.update(moved)
                if finished is not None:
                    self._account(started)
                    self._require_finite(*finished)
                    if self.resume is not None:
                        self.resume.note_finished(sampler, *finished)
                    yield self._returned(*finished)
                    started = time.perf_counter()

    def decode(self, latent: Tensor) -> NDArray[np.uint8]:
        """The next chunk's frames, as far as they were asked for."""
        started, settings = time.perf_counter(), self.request.settings
        if not self._frames_left:
            return np.empty((0, settings.height, settings.width, 3), np.uint8)
        piece, end = self._geometry.decoded_together, self._frames_to_drop + self._frames_left
        needed = math.ceil(self._geometry.latent_frames(end) / piece) * piece
        with naming_remedies(self.job):
            decoded = self._decode(latent[:, :needed])
        frames = decoded[self._frames_to_drop : end].cpu().numpy()
        self._frames_to_drop = max(0, self._frames_to_drop - len(decoded))
        self._frames_left -= len(frames)
        self._account(started)
        if len(frames):
            self._first_frame_seconds = self._first_frame_seconds or self._seconds
        return frames

    def __iter__(self) -> Iterator[NDArray[np.uint8]]:
        return filter(len, map(self.decode, self.latents()))

    @property
    def stats(self) -> dict[str, Any]:
        """So far. Times leave out loading the DiT, encoding the inputs, and whatever the caller does."""
        sampler, cache = self.sampler, self.sampler.cache
        return {
            "chunk_runs": sampler.tally.chunk_runs,
            "flops": sampler.flops,
            "seconds": self._seconds,
            "first_frame_seconds": self._first_frame_seconds,
            "kv_bytes_peak": cache.history_bytes_peak,
            "kv_bytes_in_flight_peak": cache.held_bytes_peak,
            "peak_memory_bytes": self._peak_memory,
            "computed_steps": sampler.tally.computed_steps,
            "starved_chunks": sampler.tally.starved_chunks,
        }

    @property
    def kept_tokens(self) -> NDArray[np.float32] | None:
        """[stored chunks, latent frames, token rows, token columns]: see `KVCache.kept_share`."""
        share = self.sampler.cache.kept_share()
        return None if share is None else share.reshape(-1, *self.request.settings.token_grid).cpu().numpy()

    @property
    def record(self) -> dict[str, Any]:
        return make_record(self.request, self.objects, self.weights, str(self._device), self.stats)
