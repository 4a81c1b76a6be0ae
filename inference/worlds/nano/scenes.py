"""The world that nano knows: its captions, its shapes, and the clips of its recall test."""

from dataclasses import dataclass
from itertools import product
from types import MappingProxyType

import numpy as np
from numpy.typing import NDArray

SIZE = 64
CHUNK_FRAMES = 8
RADIUS = 11
SPEED = 1.5
BACKGROUND = (20, 20, 28)
COLOURS = MappingProxyType(
    {
        "red": (230, 50, 50),
        "green": (50, 210, 70),
        "blue": (60, 90, 240),
        "yellow": (240, 220, 50),
        "cyan": (50, 215, 225),
        "magenta": (225, 60, 215),
    }
)
SHAPES = ("circle", "square", "triangle")
DIRECTIONS = MappingProxyType({"right": (1, 0), "left": (-1, 0), "down": (0, 1), "up": (0, -1)})
CURTAIN_CAPTION = "a shape hides behind a curtain"
CURTAIN_CUE_ROWS = 12
"""How far the curtain lifts at the end of the chunk before it opens: too little to show the shape."""

Frames = NDArray[np.uint8]


def caption(colour: str, shape: str, direction: str) -> str:
    return f"a {colour} {shape} moves {direction}"


def moving_captions() -> list[str]:
    return [caption(*words) for words in product(COLOURS, SHAPES, DIRECTIONS)]


def share_covered(shape: str, dx: np.ndarray, dy: np.ndarray, radius: int, margin: int) -> np.ndarray:
    """Return the share that a shape covers of the pixels at these offsets from its centre.

    The triangle fills a square of twice the `radius`. The circle stays `margin` inside that, and the square half of it.
    """
    if shape == "circle":
        distance = np.sqrt(dx**2 + dy**2) - (radius - margin)
    elif shape == "square":
        distance = np.maximum(abs(dx), abs(dy)) - (radius - margin / 2)
    else:
        distance = np.maximum(dy - radius, (2 * abs(dx) - dy - radius) / 5**0.5)
    return np.clip(0.5 - distance, 0, 1)


def coverage(shape: str, x: NDArray[np.floating], y: NDArray[np.floating]) -> NDArray[np.float32]:
    """Return the share of each pixel that the shape covers when centred at each (x, y), as [len(x), SIZE, SIZE]."""
    centres = np.arange(SIZE, dtype=np.float32) + 0.5
    dx = centres[None, None, :] - x.astype(np.float32)[:, None, None]
    dy = centres[None, :, None] - y.astype(np.float32)[:, None, None]
    return share_covered(shape, dx, dy, RADIUS, margin=1)


def paint(colour: str, covered: NDArray[np.float32]) -> Frames:
    shades = np.linspace(BACKGROUND, COLOURS[colour], 256).round().astype(np.uint8)
    return shades[(covered * 255).round().astype(np.uint8)]


@dataclass(frozen=True)
class CurtainScene:
    """A rippling curtain opens on a shape for chunk `shown`, hides it for `hidden` chunks, and opens again.

    The caption gives neither colour nor shape, so only the history can tell what comes back.
    """

    colour: str
    shape: str
    x: float
    y: float
    shown: int
    hidden: int
    ripple: int
    caption = CURTAIN_CAPTION

    @classmethod
    def random(cls, rng: np.random.Generator) -> "CurtainScene":
        return cls(
            colour=str(rng.choice(list(COLOURS))),
            shape=str(rng.choice(SHAPES)),
            x=rng.uniform(RADIUS, SIZE - RADIUS),
            y=rng.uniform(RADIUS, SIZE - RADIUS - CURTAIN_CUE_ROWS - 1),
            shown=int(rng.integers(0, 4)),
            hidden=int(rng.integers(4, 8)),
            ripple=int(rng.integers(0, 24)),
        )

    @property
    def returns(self) -> int:
        """The chunk in which the shape is back. The chunks before it are a recall test's prefix."""
        return self.shown + 1 + self.hidden

    def draw(self, frames: int) -> Frames:
        time = np.arange(frames)
        chunk, offset = np.divmod(time, CHUNK_FRAMES)
        lift = np.where((chunk == self.shown) | (chunk >= self.returns), SIZE, 0)
        about_to_open = (chunk + 1 == self.shown) | (chunk + 1 == self.returns)
        lift = np.where(about_to_open, np.maximum(offset - 3, 0) * CURTAIN_CUE_ROWS // 4, lift)
        folds = 110 + 30 * np.sin(2 * np.pi * (np.arange(SIZE) + self.ripple + time[:, None]) / 24)
        stage = paint(self.colour, coverage(self.shape, np.array([self.x]), np.array([self.y])))
        covered = np.arange(SIZE) < SIZE - lift[:, None]
        return np.where(covered[:, :, None, None], folds.round().astype(np.uint8)[:, None, :, None], stage)
