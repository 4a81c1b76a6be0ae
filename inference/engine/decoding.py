"""Turns one video's latents into the frames that were asked for."""

import copy
import inspect
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from inference.core.components import VideoCodec
from inference.errors import require
from inference.job import Job

Frames = NDArray[np.uint8]
"""Frames are bytes, [frames, height, width, 3]."""


class Decoder:
    """Decodes one video's latents in turn, and leaves out the frames that were not asked for."""

    def __init__(self, job: Job, vae: VideoCodec) -> None:
        self.job, self.vae, self.geometry = job, vae, job.settings.geometry
        self._stream = vae.stream()
        # A causal VAE's latents mean nothing without those before them, so a clip's are decoded too, and dropped.
        self.first_latent = 0 if self.geometry.causal_vae else job.first_returned
        self._frames_to_drop = self.geometry.pixel_frames(job.first_returned - self.first_latent)
        self.frames_made = 0

    def decode(self, latent: Tensor) -> Frames:
        settings, end = self.job.settings, None
        if self.job.num_frames is not None:
            frames_left = self.job.num_frames - self.frames_made
            if not frames_left:
                return np.empty((0, settings.height, settings.width, 3), np.uint8)
            end = self._frames_to_drop + frames_left
            piece = self.geometry.decoded_together
            pieces_needed = math.ceil(self.geometry.latent_frames(end) / piece)
            latent = latent[:, : pieces_needed * piece]
        decoded = self._stream(latent)
        frames = decoded[self._frames_to_drop : end].cpu().numpy()
        self._frames_to_drop = max(0, self._frames_to_drop - len(decoded))
        self.frames_made += len(frames)
        return frames

    def fork(self, weights: Sequence[object]) -> "Decoder":
        """Return a decoder that goes on from here. The objects in `weights` are shared, and not copied."""
        require(
            not inspect.isfunction(self._stream),
            "The VAE's stream() returned a function, whose state cannot be copied for a fork. Return an object.",
        )
        twin = copy.copy(self)
        twin._stream = copy.deepcopy(self._stream, {id(shared): shared for shared in weights})
        return twin

    def free(self) -> None:
        """Drop what the stream remembers of earlier frames."""
        self._stream = self.vae.stream()
