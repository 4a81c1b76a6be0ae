"""The world that micro knows: its captions, how its scenes are drawn, and the clips of its recall test."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import product
from types import MappingProxyType

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from inference.worlds.micro.photographs import Ground
from inference.worlds.nano.scenes import CHUNK_FRAMES, COLOURS, DIRECTIONS, SHAPES, Frames, share_covered

SIZE = 128
RADIUS = 22
PAN_SPEED = 2
"""Pixels a frame, which is one token a chunk."""
OBJECT_SPEED = 1.5
HEADINGS = MappingProxyType({"east": (1, 0), "west": (-1, 0), "south": (0, 1), "north": (0, -1)})
"""Objects have words of their own, because micro's T5 barely tells where in a caption a word stands."""
HIDING_CAPTION = "the hidden shapes come back"
HIDING_CHUNKS = 9
"""The chunks before the hidden shapes come back."""


def caption(pan: str, *thing: str) -> str:
    """Return a pan's caption. `thing` is an object's colour, shape and heading, or nothing."""
    return f"the camera pans {pan}" + (" as a {} {} moves {}".format(*thing) if thing else "")


def object_captions() -> list[str]:
    return [caption(*words) for words in product(DIRECTIONS, COLOURS, SHAPES, HEADINGS)]


def all_captions() -> list[str]:
    return [*object_captions(), *map(caption, DIRECTIONS), HIDING_CAPTION]


@cache
def stencil(shape: str) -> NDArray[np.uint8]:
    """Return how much of each pixel the shape covers, from 0 to 255, in a square of twice `RADIUS`."""
    dy, dx = np.indices((2 * RADIUS, 2 * RADIUS)) + 0.5 - RADIUS
    return (255 * share_covered(shape, dx, dy, RADIUS, margin=2)).astype(np.uint8)


@dataclass(frozen=True)
class Thing:
    """A shape whose square has its top left corner at (x, y)."""

    colour: str
    shape: str
    x: int
    y: int

    def corner(self, frame: int) -> tuple[int, int]:
        return self.x, self.y


@dataclass(frozen=True)
class View:
    """A part of the frame. Training draws parts, which cost less."""

    top: int = 0
    left: int = 0
    height: int = SIZE
    width: int = SIZE


@dataclass(frozen=True)
class Scene:
    """A photograph that slides through the frame, with shapes in front of it."""

    ground: Ground
    pan: str

    def travelled(self, frames: NDArray[np.integer]) -> NDArray[np.integer]:
        """Return how many pixels the camera has gone in the direction of `pan`."""
        return PAN_SPEED * frames

    def things_at(self, frame: int) -> Sequence[Thing]:
        return ()

    def draw(self, frames: int | Sequence[int] | NDArray[np.integer], view: View | None = None) -> Frames:
        """Draw so many frames from the start, or the frames that have the given numbers."""
        view, numbers = view or View(), np.arange(frames) if isinstance(frames, int) else np.asarray(frames)
        xs, ys = np.outer(DIRECTIONS[self.pan], self.travelled(numbers))
        height, width = view.height + np.ptp(ys), view.width + np.ptp(xs)
        strip = Image.fromarray(self.ground.crop(view.top + ys.min(), view.left + xs.min(), height, width))
        drawn = []
        for number, x, y in zip(numbers.tolist(), xs - xs.min(), ys - ys.min(), strict=True):
            image = strip.crop((x, y, x + view.width, y + view.height))
            for thing in self.things_at(number):
                left, top = thing.corner(number)
                mask = Image.fromarray(stencil(thing.shape))
                image.paste(COLOURS[thing.colour], (left - view.left, top - view.top), mask)
            drawn.append(np.asarray(image))
        return np.stack(drawn)


def random_look(rng: np.random.Generator) -> tuple[str, str]:
    return list(COLOURS)[rng.integers(len(COLOURS))], SHAPES[rng.integers(len(SHAPES))]


def corners_in_quarters(rng: np.random.Generator) -> NDArray[np.integer]:
    """Return the x and y of four shapes' top left corners, so that each lies in its own quarter of the frame."""
    half = SIZE // 2
    return np.array(list(product((0, half), repeat=2))) + rng.integers(half - 2 * RADIUS + 1, size=(4, 2))


def random_pan(rng: np.random.Generator) -> str:
    return list(DIRECTIONS)[rng.integers(len(DIRECTIONS))]


@dataclass(frozen=True)
class HidingScene(Scene):
    """Four shapes, one to a quarter of the frame, are hidden behind a sliding photograph.

    Each is in front of it for one chunk of its own, and all come back in chunk `returns`, by default after 1 to 8
    chunks out of sight. The caption gives no colour, shape or place. The photograph's speed is no whole number of
    tokens, so its tokens do not repeat.
    """

    speed: float
    things: tuple[Thing, ...]
    shown: tuple[int, ...]
    returns: int = HIDING_CHUNKS
    caption = HIDING_CAPTION

    @classmethod
    def random(cls, rng: np.random.Generator) -> "HidingScene":
        things = tuple(Thing(*random_look(rng), int(x), int(y)) for x, y in corners_in_quarters(rng))
        shown = tuple(map(int, rng.choice(HIDING_CHUNKS - 1, len(things), replace=False)))
        return cls(Ground.random(rng), random_pan(rng), rng.uniform(2.2, 2.8), things, shown)

    def travelled(self, frames: NDArray[np.integer]) -> NDArray[np.integer]:
        return (self.speed * frames).round().astype(int)

    def things_at(self, frame: int) -> Sequence[Thing]:
        chunk = frame // CHUNK_FRAMES
        pairs = zip(self.things, self.shown, strict=True)
        return [thing for thing, shown in pairs if chunk == shown or chunk >= self.returns]
