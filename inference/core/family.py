"""What a model family gives the engine. docs/methods.md shows how to write one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from inference.core.case import CheckCase
from inference.core.cost import Cost
from inference.core.layout import Layout, TensorSource
from inference.core.noise import Noise
from inference.core.run import Denoiser, Flight, Route, Run
from inference.core.schedule import Schedule, Timeline
from inference.core.settings import Settings
from inference.errors import InputError, require
from inference.support.remote import Remote


@dataclass(frozen=True, eq=False)
class Inputs:
    """What one video starts from."""

    prompts: Sequence[tuple[int, Tensor]]
    """Each prompt's first chunk and its rows [tokens, text channels], in order."""
    noise: Noise
    prefix: Tensor | None = None
    """[channels, latent frames, rows, columns]."""
    renoise: Tensor | None = None
    """The caller's draws, for a family that adds fresh noise between steps."""
    negative: Tensor | None = None
    """The negative prompt's rows, for a model whose `guided` accepts one."""


class Diffusion:
    """A family's part in one generation: it gives each run its time and text, and moves the latents."""

    def run(self, route: Route, latent: Tensor, own: int | None, step: int) -> Run:
        """`own` is the chunk's own step. It is None if the chunk is finished, and `latent` is then the newest such."""
        raise NotImplementedError

    def move(self, flight: Flight, velocity: Tensor | None, euler: Callable[[], Tensor]) -> Tensor:
        """The chunk's latent after this step. `euler` takes the reuse policy's step, which can fill in for None."""
        return euler()

    def finish(self, chunk: int, latent: Tensor) -> None:
        """Told of each chunk as it is finished, those of the prefix too."""

    def state(self) -> dict[str, Any]:
        """What `restore` needs to carry on, as tensors and plain containers."""
        return {}

    def restore(self, state: dict[str, Any]) -> None:
        pass


class Family:
    """One kind of model, under some settings. Only `diffusion` has no default."""

    takes_euler_steps: ClassVar[bool] = True
    """Whether a reuse policy can stand in for a skipped step."""
    runs_token_subsets: ClassVar[bool] = False
    """Whether its DiT honours `Run.tokens`, which `parallel=context` needs."""
    noises_prefix: ClassVar[bool] = True
    """Whether noise that is given or drawn whole also covers the prefix's frames."""

    released_dtype: ClassVar[str | None] = None
    """That of the linears in its files. On a CPU, weights that are used in it stay views of those files."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def schedule(self, timeline: Timeline) -> Schedule:
        """Raises `InputError` for a timeline that the model cannot make."""
        prefix_chunks = timeline.prefix_frames // self.settings.geometry.chunk_frames
        return Schedule(steps=self.settings.num_inference_steps, chunks=timeline.chunks, prefix_chunks=prefix_chunks)

    def diffusion(self, schedule: Schedule, denoiser: Denoiser, inputs: Inputs) -> Diffusion:
        raise NotImplementedError

    @property
    def cost(self) -> Cost:
        return Cost(self.settings.geometry)

    def clean_prompt(self, prompt: str) -> str:
        """As the text encoder gets it."""
        return prompt

    def usable_prefix(self, frames: int) -> int:
        """How many of a clip's last frames can be continued."""
        factor = self.settings.geometry.time_factor
        return frames // factor * factor or 1

    def check_call(self, timeline: Timeline, renoise: Tensor | None) -> None:
        """Refuse, or warn of, what one call asks for. No weights have loaded."""
        require(renoise is None, f"{self.settings.model.name} adds no noise between steps. Leave out renoise.")

    def remote_files(self) -> Sequence[Remote]:
        """What is downloaded for the family itself, besides the files of the three stages."""
        return ()

    def remote_weights(self) -> Sequence[Remote]:
        """What is downloaded for `open_weights`. If they give no size, it is taken to be that of the layout."""
        return ()

    def check_files(self) -> None:
        """Refuse damaged files of the family's own, as far as they are at hand. It downloads nothing."""

    def check_cases(self) -> Sequence[CheckCase]:
        """For `magiflow check`."""
        return ()

    def one_layer(self) -> Settings | None:
        """These settings with a DiT of one layer and no need of a file. `check` times it on random weights."""
        return None

    @property
    def layout(self) -> Layout | None:
        """The DiT's tensors, for `denoiser=torch`, `quant=` and `plan`."""
        return None

    def denoiser(self, device: torch.device) -> Denoiser:
        """What `denoiser=torch` is for a family without a `layout`."""
        raise InputError(f"{self.settings.model.name} has no denoiser of its own. Give denoiser._target_.")

    def open_weights(self) -> TensorSource:
        """Reads headers only."""
        raise InputError(f"{self.settings.model.name} has no checkpoint. Give denoiser._target_.")

    def onnx_graph(self, builder: Any, dit: Any) -> Any:
        """What writes a run as ONNX, for a model whose `onnx_identity` allows it: `add_layer`, then `finish`."""
        raise NotImplementedError
