"""The parts of a pipeline that a user can replace, and what each of them can declare about itself.

Every optional member has its default here. A user's object need not inherit from these classes: `adapt` gives it
the defaults that it lacks, at the place where it comes in.
"""

import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar, cast

import torch
from torch import Tensor

from inference.core.cost import Tally
from inference.core.dit import Runner
from inference.core.geometry import CodecSizes, Geometry
from inference.core.run import KV, Notes, TokenPositions
from inference.core.settings import Settings
from inference.errors import InputError, require
from inference.support.remote import Remote

Interface = TypeVar("Interface")


class Coder:
    """The members that a text encoder and a VAE share. They concern its files."""

    @staticmethod
    def remote_files(settings: Settings) -> Sequence[Remote]:
        """Return the files that must be downloaded before it can load."""
        return ()

    def check_files(self) -> None:
        """Raise `InputError` if its files are damaged. This is called before anything is denoised."""

    @property
    def folder(self) -> Path | None:
        """The folder or file of its weights, whose fingerprint goes into records and saved states."""
        return None

    def config_files(self) -> Sequence[Path]:
        """Return any files outside `folder` on which its results depend. They are fingerprinted too."""
        return ()


class TextFootprint(NamedTuple):
    """A text encoder's bytes at some settings."""

    weights: int = 0
    stays_mapped: bool = False
    """Whether its weights are used as its files hold them, and so need not fit in memory."""
    kept: int = 0
    """The host memory that an encoder that `stays_mapped` takes all the same while it is kept loaded."""


class TextEncoder(Coder):
    """The first stage, which turns prompts into rows of numbers."""

    def encode(self, prompts: Sequence[str], max_tokens: int) -> list[Tensor]:
        """Return the rows [tokens, caption channels] of each cleaned prompt, without padding."""
        raise NotImplementedError

    def check_prompt(self, prompt: str, settings: "Settings") -> None:
        """Raise `InputError` if part of a cleaned prompt would not reach the model. No weights may load."""

    def kept_loaded(self) -> AbstractContextManager[None]:
        """Return a context during which weights that get loaded are not freed again."""
        return nullcontext()

    def warm_up(self) -> None:
        """Do now what would slow the first prompt that is in no cache. The server calls this inside `kept_loaded`."""

    @classmethod
    def footprint(cls, settings: Settings) -> TextFootprint:
        """Return its bytes, for `plan`."""
        return TextFootprint()


class EncodingFootprint(NamedTuple):
    """The bytes and the work of encoding a source, one chunk at a time."""

    weights: int = 0
    scratch: int = 0
    state: int = 0
    flops: int = 0


class CodecFootprint(NamedTuple):
    """A VAE's bytes and work at some settings."""

    decoder: int = 0
    encoder: int = 0
    scratch: int = 0
    """The most bytes that decoding a chunk holds besides the weights."""
    state: int = 0
    """The bytes that a stream keeps between chunks."""
    flops: int = 0
    """The FLOPs of decoding one chunk."""
    attention_flops: int = 0
    """The part of `flops` that is attention."""
    spared_by_fusing: int = 0
    """The bytes of memory traffic that compiling spares in each chunk."""
    traffic: int = 0
    """The bytes that decoding a chunk moves outside its products, even when it is compiled."""
    restyling: EncodingFootprint = EncodingFootprint()


class StreamEncoder(NamedTuple):
    """Encodes a video piece by piece, to the latents of the whole."""

    encode: Callable[[Tensor, dict[Any, Tensor]], Tensor]
    """Takes the next frames, and a memory that is empty at the video's start. It may replace the memory's tensors."""
    lookahead: int = 0
    """The number of frames beyond a latent frame's own that it needs."""


@dataclass(frozen=True)
class StatelessStream:
    """The stream of a VAE that has none of its own. Each piece is decoded as a video by itself."""

    decode: Callable[[Tensor], Tensor]

    def __call__(self, latents: Tensor) -> Tensor:
        return self.decode(latents)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


class VideoCodec(Coder):
    """The last stage: a VAE, which converts between frames and latents."""

    sizes: CodecSizes | None = None
    """The channels and strides of its latents. A codec that declares none is taken to have the model's."""

    def encode(self, frames: Tensor) -> Tensor:
        """Turn bytes [frames, height, width, 3] into latents [channels, latent frames, rows, columns]."""
        raise NotImplementedError

    def decode(self, latents: Tensor) -> Tensor:
        """Turn the latents of a video, from its start, into bytes."""
        raise NotImplementedError

    def stream(self) -> Callable[[Tensor], Tensor]:
        """Return a callable that decodes one video's pieces in turn. A fork copies it with `copy.deepcopy`."""
        return StatelessStream(self.decode)

    def stream_encoder(self, device: torch.device) -> StreamEncoder:
        """Load and return the encoder with which a source is restyled."""
        raise InputError("This VAE has no stream_encoder, so it cannot take a source. Use the model's own VAE.")

    def compiled(self, runner: Runner) -> "VideoCodec":
        """Return a VAE with the same weights, whose decoder runs through compiled kernels."""
        return self

    def dealing_tiles(self, deal: Callable[..., list[Tensor]]) -> "VideoCodec":
        """Return a VAE with the same weights, which lets `deal` share its tiles out among several processes."""
        return self

    @staticmethod
    def footprint(settings: Settings) -> CodecFootprint:
        """Return its bytes and work, for `plan`."""
        return CodecFootprint()


@dataclass(frozen=True, eq=False)
class Site:
    """A site tells an attention where it is: in which layer of which run, and which tokens it has been given."""

    layer: int
    chunk: int
    step: int
    """The global step."""
    kind: str
    """The run's pass."""
    query_positions: TokenPositions
    key_positions: Sequence[TokenPositions]
    """The positions of each block's keys, oldest block first. The last block is the run's own."""
    geometry: Geometry
    tally: Tally
    notes: Notes = field(default_factory=dict)
    """The attention keeps here what it remembers of this video."""


class AttentionBackend:
    """An `attention=` choice. It is called for self-attention and for cross-attention."""

    takes_bias = True
    """Whether it can add a block's bias to the logits."""
    least_generation: int | None = None
    """If this is set, it needs bfloat16 and a GPU of at least this major compute capability."""
    ignores_order = False
    """Whether the keys may come in any order, so that they can be read where they lie in the cache's buffer."""
    self_attention: Any = None
    """A method `(queries, blocks, site)` of this name takes the self-attention, and counts its own work."""
    pairs: Any = None
    """A method `(geometry, queries, own, others)` of this name tells `plan` how many pairs it computes."""

    def __call__(self, queries: Tensor, blocks: Sequence[KV]) -> Tensor:
        raise NotImplementedError

    @property
    def tolerance(self) -> float:
        """The relative error that `magiflow check` allows it, beyond rounding."""
        return 0.0

    def scratch_bytes(self, geometry: Geometry, seen_bytes: float, on_gpu: bool) -> float:
        """Return the temporary bytes of a call over so many bytes of K/V, if they exceed a join's."""
        return 0


class _Adapter:
    """An adapter shows a component's own members, and an interface's defaults for those that it lacks."""

    def __init__(self, component: Any, interface: type) -> None:
        self._component, self._interface = component, interface

    def __getattr__(self, name: str) -> Any:
        if hasattr(self._component, name):
            return getattr(self._component, name)
        default = inspect.getattr_static(self._interface, name)
        if hasattr(default, "__get__"):  # a method or a property, which must be bound
            return default.__get__(self, self._interface)
        return default

    def __call__(self, *arguments: Any) -> Any:
        return self._component(*arguments)


def adapt(component: Any, interface: type[Interface]) -> Interface:
    """Return the component with every member of the interface. It may be an object, or a config's `_target_`."""
    if isinstance(component, (interface, _Adapter)):
        return cast(Interface, component)
    return cast(Interface, _Adapter(component, interface))


def unadapted(component: Any) -> Any:
    """Return the component as its owner gave it."""
    return component._component if isinstance(component, _Adapter) else component


def require_finite(stage: str, *tensors: Tensor) -> None:
    """Refuse a stage's output if it holds NaN or infinity. This waits for the device, so call it once a chunk."""
    require(
        all(tensor.isfinite().all() for tensor in tensors),
        f"The {stage} gave NaN or infinity. Most likely its weights are damaged: download them again.",
    )


def as_bytes(values: Tensor, rounds: bool = False) -> Tensor:
    """Turn a decoder's values, from -1 to 1, into bytes. They are rounded down unless `rounds` is set."""
    require_finite("VAE", values.sum())  # NaN would silently turn black
    levels = (127.5 * (values + 1)).clamp(0, 255)
    if rounds:
        levels = levels.round()
    return levels.to(torch.uint8)
