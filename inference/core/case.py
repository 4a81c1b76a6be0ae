"""A small call with a stored result, which `magiflow check` repeats on the user's machine."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True, eq=False)
class CheckCase:
    """A case's files ship with the package. It runs with the user's device, precision and methods."""

    name: str
    overrides: tuple[str, ...]
    """The overrides that select its small model and its sizes."""
    arguments: Mapping[str, Any]
    """The call's arguments. They include `prompt_embeds` and the noise, so nothing is encoded or drawn."""
    latents: Tensor
    """The exact result, in fp32."""
    tolerances: Mapping[str, float]
    """The most relative error of a right machine, for float32, bfloat16, fp8, int8 and int4."""
    frames: Tensor | None = None
    """The bytes [frames, height, width, 3] that the first chunk of `latents` decodes to, if it has a VAE."""
