"""diffusers' `callback_on_step_end`, for a sampler that has several chunks in flight."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from inference.engine.sampler import Sampler
from inference.errors import require, warn_if

Callback = Callable[[Any, int, torch.Tensor, dict[str, Any]], Mapping[str, Any] | None]


def _returned_latents(changes: Any, latents: torch.Tensor) -> torch.Tensor:
    """Return the latents among a callback's changes, and speak up about any change that cannot act."""
    require(
        isinstance(changes, Mapping),
        f'callback_on_step_end returned a {type(changes).__name__}. Return {{"latents": tensor}}, or None.',
    )
    for name in changes:
        require(
            "embeds" not in str(name),
            f"callback_on_step_end returned {name}, and it can change only the latents. "
            "Change the prompt with timed prompts, or with set_prompt on a pipe.session(...).",
        )
        warn_if(name not in ("latents", "chunks"), f'callback_on_step_end returned {name!r}. Only "latents" is read.')
    returned = changes.get("latents", latents)
    require(
        isinstance(returned, torch.Tensor),
        f"callback_on_step_end returned latents as a {type(returned).__name__}. Return a torch.Tensor.",
    )
    return returned


@dataclass
class StepEnd:
    """Shows the callback the chunks in flight as one tensor, and takes back the one that it returns."""

    pipeline: Any
    callback: Callback
    interrupted: bool = False
    """Whether the callback has set `pipe._interrupt`, as it does in diffusers to stop early."""

    def __call__(self, sampler: Sampler) -> None:
        flights = list(sampler.flights.values())
        latents = torch.cat([flight.latent for flight in flights], dim=1)[None]
        timestep = torch.tensor(1000.0 * (1 - sampler.clock.times[flights[0].step - 1]))
        given = {"latents": latents, "chunks": list(sampler.flights)}
        changes = self.callback(self.pipeline, sampler.step - 1, timestep, given)
        if changes is None or changes is False:  # it may have edited its argument instead
            changes = given
        returned = _returned_latents(changes, latents)
        self.interrupted = vars(self.pipeline).pop("_interrupt", False)
        require(
            returned.shape == latents.shape,
            f"callback_on_step_end returned latents of {list(returned.shape)}. Keep them {list(latents.shape)}.",
        )
        for flight, latent in zip(flights, returned[0].to(latents).chunk(len(flights), dim=1), strict=True):
            flight.latent = latent.contiguous()
