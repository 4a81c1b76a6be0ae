"""What a call returns."""

import base64
import os
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from inference.engine.record import record_text
from inference.errors import InputError
from inference.media.writer import encode_mp4, write_video


@dataclass(frozen=True, eq=False)
class Output:
    frames: NDArray[np.uint8] | None = field(repr=False)
    """[num_frames, height, width, 3]; None with `output_type="latent"`."""
    latents: Tensor = field(repr=False)
    """[1, 16, latent frames, height / 8, width / 8], in whole chunks."""
    stats: dict[str, Any]
    record: dict[str, Any] = field(repr=False)
    kept_tokens: NDArray[np.float32] | None = field(default=None, repr=False)
    """With a `kv=` that evicts: [chunks, latent frames, rows, columns], the share of heads that kept each token."""

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write an mp4, a GIF, or PNG frames if `path` has no suffix, and the record."""
        if self.frames is None:
            raise InputError("There are no frames to save. Call the pipeline without output_type='latent'.")
        write_video(path, self.frames, self.record["config"]["fps"], record_text(self.record))

    def _repr_html_(self) -> str | None:
        if self.frames is None:
            return None
        video = base64.b64encode(encode_mp4(self.frames, self.record["config"]["fps"])).decode()
        style = "min-width: 256px; max-width: 100%"
        return f'<video controls autoplay loop muted style="{style}" src="data:video/mp4;base64,{video}"></video>'
