"""What a denoiser is asked to do: runs of chunks, and the cache through which they see each other."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from torch import Tensor


class KV(NamedTuple):
    """Keys and values [KV heads, tokens, head size], and what is added to their logits.

    `bias` is [KV heads or query heads, 1 or queries, tokens].
    """

    keys: Tensor
    values: Tensor
    bias: Tensor | None = None


Attention = Callable[[Tensor, Sequence[KV]], Tensor]
"""Takes queries [heads, tokens, head size] and the visible blocks; returns the queries' shape."""

Pass = str
"""A run's kind. "text" has the prompt, "null" the null caption, and "alone" is blind to other chunks. "clean" stores
a finished chunk's K/V, "clean_text" makes them for one step, and "refresh" rewrites those of several chunks."""

Notes = dict[str, Any]
"""A policy's memory. It is saved with a run's state, so it holds tensors, numbers and lists of them."""

RunKey = tuple[int, Pass]


@dataclass(eq=False)
class Flight:
    """A chunk that is being denoised."""

    chunk: int
    """Its index, from the start of the prefix."""
    latent: Tensor
    """[channels, frames, rows, columns], fp32."""
    step: int = 0
    """How many steps it has taken."""
    notes: Notes = field(default_factory=dict)
    """For the reuse policy's own use."""


@dataclass(eq=False)
class Caption:
    """Rows [tokens, caption channels]. The denoiser keeps here what it derives from them."""

    rows: Tensor
    embedded: Tensor | None = None
    kv: dict[int, KV] = field(default_factory=dict)


@dataclass(eq=False)
class Positions:
    """Where a chunk lies in the video. The denoiser keeps the chunk's rotary table here."""

    first_frame: int
    table: Tensor | None = None


@dataclass(frozen=True)
class Route:
    """The K/V that a run reads and writes, besides seeing its own."""

    chunk: int
    kind: Pass
    history: range = range(0)
    """The finished chunks that it sees, as far as the cache has kept them."""
    neighbours: tuple[RunKey, ...] = ()
    """The runs whose K/V it sees: from this step, or else from when they last ran."""
    hold: bool = False
    """Keep its K/V for later steps."""
    frames: tuple[range, ...] | None = None
    """If given, only these latent frames of `history` are seen."""
    span: range | None = None
    """A refresh's own latent frames, which end with its chunk."""

    @property
    def key(self) -> RunKey:
        return self.chunk, self.kind


class Shortcut(Protocol):
    """A run's leave to pass by some layers. Residuals are [tokens, D]: what layers added to their input."""

    layers: range
    taken: bool

    def take(self, residual: Tensor) -> Tensor | None:
        """Given the residual of the layers before them: what to add in their place, or None to run them."""

    def keep(self, residual: Tensor | None) -> None:
        """Their residual, if they were run. None if the run ended inside them."""


@dataclass(frozen=True, eq=False)
class Run:
    """One chunk going through the layers once."""

    route: Route
    latent: Tensor
    """[channels, frames, rows, columns], fp32."""
    time: float
    delta: float | None
    caption: Caption
    text_flag: bool
    positions: Positions
    needs_velocity: bool = True
    tokens: Tensor | None = None
    """Sorted indices of the tokens to run, or None for all."""
    shortcut: Shortcut | None = None
    """Given only to a denoiser that declares `takes_shortcuts`."""


class Heads(NamedTuple):
    """A run's rotated queries and keys and its values [heads, tokens, size], and their input [tokens, D]."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    hidden: Tensor


class Cache(Protocol):
    """What a denoiser's layers hand their queries, keys and values to."""

    def attend(self, layer: int, run: Run, heads: Heads, attention: Attention | None) -> Tensor | None:
        """Take in the run's K/V; given `attention`, return its result over all that the run sees."""

    def end_layer(self, layer: int) -> None:
        """The step's runs have all passed this layer."""


class Denoiser(Protocol):
    """The middle stage: it takes each run through its layers, calling the cache in each."""

    def __call__(self, runs: Sequence[Run], cache: Cache) -> list[Tensor | None]:
        """Each run's velocity, shaped like its latent and 0 at tokens left out; None where not needed."""

    def embed(self, latent: Tensor) -> Tensor:
        """The latent's tokens [tokens, D] as they enter the first layer."""

    def null_caption(self) -> Tensor:
        """The rows that stand for no prompt."""
