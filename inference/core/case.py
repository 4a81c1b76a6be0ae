"""A small call with a stored result, which `magiflow check` repeats on the user's machine."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True, eq=False)
class CheckCase:
    """Its files ship with the package. It runs with the user's device, dtype, quant, attention, compile and offload."""

    name: str
    overrides: tuple[str, ...]
    """What selects its small model and its sizes."""
    arguments: Mapping[str, Any]
    """The call's, with `prompt_embeds` and the noise, so that it needs no text encoder and draws nothing."""
    latents: Tensor
    """The exact result, in fp32."""
    tolerances: Mapping[str, float]
    """The most relative error of a right machine, for float32, bfloat16, fp8, int8 and int4."""
    frames: Tensor | None = None
    """Bytes [frames, height, width, 3] that the first chunk of `latents` decodes to, if it has a VAE."""
