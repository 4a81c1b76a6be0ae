"""The interface between a model family and the engine. docs/methods.md shows how to write a family."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from inference.core.case import CheckCase
from inference.core.cost import Cost
from inference.core.cue import Cue
from inference.core.denoiser import Denoiser
from inference.core.layout import Layout, TensorSource
from inference.core.run import Flight, Route, Run
from inference.core.schedule import Clock, Schedule, Timeline
from inference.core.script import Prompts, Script
from inference.core.transfer import upload
from inference.errors import InputError, require
from inference.support.remote import Remote


@dataclass(frozen=True)
class Noise:
    """The source of each chunk's starting noise."""

    seed: int
    shape: tuple[int, int, int, int]
    """The shape of one chunk's latent."""
    device: torch.device
    whole: Tensor | None = None
    """The noise of all the chunks, if the caller supplies it."""
    first_chunk: int = 0
    """The chunk with which `whole` starts."""
    overlap: int = 0
    """The frames of `whole` that a chunk shares with the one before."""

    def draw(self, *stream: int, count: int = 1) -> Tensor:
        """Return noise [count, *shape]. It is drawn on the host from the seed and `stream`, so all devices agree."""
        generator = np.random.default_rng([self.seed, *stream])
        return torch.from_numpy(generator.standard_normal((count, *self.shape), np.float32))

    def for_chunk(self, chunk: int) -> Tensor:
        """Return the noise from which a chunk starts. It does not depend on the video's length."""
        if self.whole is None:
            (noise,) = self.draw(chunk)
        else:
            start = (chunk - self.first_chunk) * (self.shape[1] - self.overlap)
            noise = self.whole[:, start : start + self.shape[1]]
        return upload(noise, self.device, torch.float32)


@dataclass(frozen=True, eq=False)
class Inputs:
    """The tensors from which one video starts, once its prompts and its image or clip have been encoded."""

    script: Script
    noise: Noise
    prefix: Tensor | None = None
    """The latents of the image or clip, [channels, latent frames, rows, columns]."""
    renoise: Tensor | None = None
    """The caller's draws, for a family that adds fresh noise between steps."""
    negative: Tensor | None = None
    """The negative prompt's rows, for a model whose `guided` accepts one."""
    strength: float = 1.0
    """The call's strength, which holds until a cue gives another."""
    last_image: Tensor | None = None
    """The latent frame of the image on which the video ends."""

    @property
    def prompts(self) -> Prompts:
        return self.script.prompts

    def noise_at(self, chunk: int) -> Noise:
        """Return the source of a chunk's noise, under the seed that holds for it."""
        seed = self.script.at(chunk).seed
        return self.noise if seed is None else replace(self.noise, seed=seed)

    def strength_at(self, chunk: int) -> float:
        """Return how far a chunk's source is restyled. Without a source this is 1."""
        return self.script.at(chunk).strength or self.strength

    def prefix_part(self, chunk: int) -> Tensor | None:
        """Return the latent frames of a chunk that the image or the clip gives, if there are any."""
        frames = self.noise.shape[1]
        if self.prefix is None or chunk * frames >= self.prefix.shape[1]:
            return None
        return self.prefix[:, chunk * frames : (chunk + 1) * frames]


class Diffusion:
    """A family's part in one video: it gives each run its time and text, and moves the latents.

    `inputs.script.at(chunk)` is the one record of what the caller wants of a chunk.
    """

    schedule: Schedule

    def run(self, route: Route, latent: Tensor, own: int | None, step: int) -> Run:
        """Return the run that takes this route.

        `own` is the chunk's own step. It is None for a finished chunk, and `latent` is then the newest finished one.
        """
        raise NotImplementedError

    def starting_latent(self, chunk: int, noise: Tensor) -> Tensor:
        """Return the latent with which a chunk enters. A family may put given frames beside the noise."""
        return noise

    def new_frames(self, chunk: int, latent: Tensor) -> Tensor:
        """Return the frames of a finished chunk that the video goes on with."""
        return latent

    def move(self, flight: Flight, velocity: Tensor | None, euler: Callable[[], Tensor]) -> Tensor:
        """Return the chunk's latent after this step. `euler` takes the reuse policy's step.

        `velocity` is None if the policy skipped the chunk, or some of its tokens.
        """
        return euler()

    def prediction(self, flight: Flight, velocity: Tensor, clock: Clock) -> Tensor:
        """Return the finished chunk as this step's velocity foresees it."""
        return flight.latent.add(velocity, alpha=1 - clock.times[flight.step])

    def probe(self, chunk: int) -> tuple[Flight, Run] | None:
        """Return a chunk of the prefix as noise, and its first run as if it were generated, if the family can."""
        return None

    def finish(self, chunk: int, latent: Tensor) -> None:
        """Take note of a chunk that has been finished. The prefix's chunks are reported too."""

    def steer(self, schedule: Schedule, prompts: Prompts) -> None:
        """Go on with this schedule, after a live session has changed the script for chunks that have not begun.

        A family that does not read the script as it goes takes its prompts from here.
        """
        self.schedule = schedule

    def state(self) -> dict[str, Any]:
        """Return what `restore` needs to carry on, as tensors and plain containers."""
        return {}

    def restore(self, state: dict[str, Any]) -> None:
        """Carry on from a `state`, in a resumed run or in a fork."""


class Family:
    """One kind of model, under some settings. Only `diffusion` has no default."""

    takes_euler_steps: ClassVar[bool] = True
    """Whether a reuse policy can stand in for a skipped step."""
    runs_token_subsets: ClassVar[bool] = False
    """Whether its DiT honours `Run.tokens`, which `parallel=context` needs."""
    noises_prefix: ClassVar[bool] = True
    """Whether noise that is given or drawn whole also covers the prefix's frames."""
    steerable: ClassVar[bool] = False
    """Whether its `Diffusion` follows changes to the script, so that a live session can change the prompt."""
    restyles: ClassVar[bool] = False
    """Whether it takes a `strength`. Its schedule then has a `restyling_clock`, and one chunk in flight."""
    moves_keys: ClassVar[bool] = False
    """Whether its denoiser has a `time_rotation`, which `kv.positions=slot` needs."""
    has_steady_passes: ClassVar[bool] = False
    """Whether its runs are all alike once the window is full, and its DiT can compile them `with_whole_passes`."""
    released_dtype: ClassVar[str | None] = None
    """The dtype of the linears in its files. On a CPU, weights that are used in it stay views of those files."""

    def __init__(self, settings: Any) -> None:
        """`settings` are the `Settings`. They make their family, so this module stands below theirs."""
        self.settings = settings

    @cached_property
    def model(self) -> Any:
        """The `model` keys, as the family's own `ModelSettings`."""
        return self.settings.model

    def schedule(self, timeline: Timeline) -> Schedule:
        """Return the schedule of one video, or raise `InputError` for a timeline that the model cannot make."""
        return Schedule(
            steps=self.settings.num_inference_steps,
            chunks=timeline.chunks,
            prefix_chunks=timeline.prefix_frames // self.settings.geometry.chunk_frames,
            switches=timeline.switches,
        )

    def diffusion(self, schedule: Schedule, denoiser: Denoiser, inputs: Inputs) -> Diffusion:
        raise NotImplementedError

    @property
    def cost(self) -> Cost:
        return Cost(self.settings.geometry)

    @property
    def default_negative(self) -> str | None:
        """The text that is encoded as the negative prompt if the call gives none. It may be empty."""
        return None

    @property
    def positions(self) -> str:
        """The model's own choice for `kv.positions`."""
        return "absolute"

    @property
    def trained_frames(self) -> int | None:
        """The most latent frames that a run spanned in training. Slot positions keep every distance within it."""
        return None

    @property
    def history_frames(self) -> int:
        """The latent frames that the model's own window holds besides a run's own. Without one it is three chunks."""
        chunk = self.settings.geometry.chunk_frames
        return max(chunk, (self.trained_frames or 4 * chunk) - chunk)

    @property
    def lanes(self) -> int:
        """The number of histories that one video keeps, which is its schedule's `lanes`."""
        return 1

    @property
    def sink_frames(self) -> int:
        """The video's first latent frames, which stay in the model's own window."""
        return 0

    def clean_prompt(self, prompt: str) -> str:
        """Return the prompt as the text encoder should get it."""
        return prompt

    @property
    def image_frames(self) -> int:
        """The number of frames to which an image is repeated, for the model to go on from."""
        return 1

    def usable_prefix(self, frames: int) -> int:
        """Return how many of a clip's last frames can be continued."""
        factor = self.settings.geometry.time_factor
        return max(1, frames // factor * factor)

    def check_cue(self, cue: Cue) -> None:
        """Refuse a cue whose options these settings cannot follow."""

    def renoise_shape(self, timeline: Timeline) -> list[int] | None:
        """Return the shape of the `renoise` that a call may give, or None if the model adds no noise between steps."""
        return None

    def check_call(self, timeline: Timeline, renoise: Tensor | None) -> None:
        """Refuse, or warn of, what one call asks for. No weights have loaded."""
        if renoise is not None:
            wanted = self.renoise_shape(timeline)
            require(wanted, f"{self.settings.model.name} adds no noise between steps. Leave out renoise.")
            require(list(renoise.shape) == wanted, f"renoise is {list(renoise.shape)}. For this call give {wanted}.")

    def remote_files(self) -> Sequence[Remote]:
        """Return the files to download for the family itself, besides those of the three stages."""
        return ()

    def remote_weights(self) -> Sequence[Remote]:
        """Return the files to download for `open_weights`. If they give no size, the layout's is assumed."""
        return ()

    def check_files(self) -> None:
        """Refuse the family's own files if they are damaged. This downloads nothing, and skips what is missing."""

    def config_files(self) -> Sequence[Path]:
        """Return the family's own files on which a video depends. Records and saved states fingerprint them."""
        return ()

    def check_cases(self) -> Sequence[CheckCase]:
        """Return the stored cases that `magiflow check` repeats."""
        return ()

    def one_layer(self) -> Any:
        """Return these settings with a DiT of one layer that needs no file, or None. `check` times that layer."""
        return None

    @property
    def layout(self) -> Layout | None:
        """The description of the DiT's tensors, which `denoiser=torch`, `quant=` and `plan` use."""
        return None

    def denoiser(self, device: torch.device) -> Denoiser:
        """Return what `denoiser=torch` stands for, in a family that has no `layout`."""
        raise InputError(f"{self.settings.model.name} has no denoiser of its own. Give denoiser._target_.")

    def open_weights(self) -> TensorSource:
        """Open the DiT's checkpoint, reading only its headers."""
        raise InputError(f"{self.settings.model.name} has no checkpoint. Give denoiser._target_.")

    def onnx_graph(self, builder: Any, dit: Any) -> Any:
        """Return the object that writes a run as ONNX, through its `add_layer` and then its `finish`."""
        raise NotImplementedError
