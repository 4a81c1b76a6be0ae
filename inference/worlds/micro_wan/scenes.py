"""micro's world as micro_wan knows it: the camera's speed varies, and the caption can change at any block.

An object does not bounce here. It leaves by one edge and enters by the other, so its caption's heading always holds.
"""

from dataclasses import dataclass
from itertools import product

import numpy as np
from numpy.typing import NDArray

from inference.worlds.micro.photographs import Ground
from inference.worlds.micro.scenes import HEADINGS, HIDING_CAPTION, RADIUS, SIZE, corners_in_quarters, stencil
from inference.worlds.nano.scenes import COLOURS, DIRECTIONS, SHAPES, Frames

BLOCK_FRAMES = 12
STILL_FRAMES = 3
"""A video's first block has 9 frames. Clips repeat their first frame so many times, which makes all blocks alike."""
CLIP_BLOCKS = 7
"""The length of the training clips, which is that of the released models'."""
SLOWEST, FASTEST = 1.25, 2.75
"""The camera's speeds, in pixels a frame."""
SPEED_CHANGE = 0.2
"""The deviation of the change in speed from one block to the next."""
LOOKS = tuple(product(COLOURS, SHAPES))
ABSENT = -1
MOST_THINGS = 4

Numbers = NDArray[np.integer]


@dataclass(frozen=True)
class Clip:
    """The places of all things in each frame. The arrays begin with the `STILL_FRAMES`."""

    ground: Ground
    camera: Numbers
    """The camera's x and y, as [frames, 2]."""
    things: Numbers
    """Each thing's index in `LOOKS` or `ABSENT`, and its top left corner's x and y, as [frames, MOST_THINGS, 3]."""
    captions: tuple[str, ...]
    """One caption for each block."""

    def _frame(self, number: int) -> Frames:
        left, top = self.camera[number]
        image = self.ground.crop(top, left, SIZE, SIZE).astype(np.float32)
        span = np.arange(2 * RADIUS)
        for look, x, y in self.things[number]:
            if look != ABSENT:
                colour, shape = LOOKS[look]
                place = np.ix_((y + span) % SIZE, (x + span) % SIZE)
                image[place] += stencil(shape)[..., None] / 255 * (COLOURS[colour] - image[place])
        return image.round().astype(np.uint8)

    def draw(self) -> Frames:
        """Return the video, whose first block has 9 frames."""
        return np.stack([self._frame(number) for number in range(STILL_FRAMES, len(self.camera))])


def path_of(velocities: NDArray[np.floating]) -> Numbers:
    """Return the place in each frame of something that has one velocity for each block."""
    steps = np.repeat(velocities, BLOCK_FRAMES, axis=0)
    steps[: STILL_FRAMES + 1] = 0
    return steps.cumsum(axis=0).round().astype(int)


def camera_path(rng: np.random.Generator, pans: list[str]) -> Numbers:
    speed, velocities = rng.uniform(SLOWEST, FASTEST), []
    for pan in pans:
        velocities.append(np.multiply(DIRECTIONS[pan], speed))
        speed = min(max(speed + rng.normal(0, SPEED_CHANGE), SLOWEST), FASTEST)
    return path_of(np.array(velocities))


@dataclass(frozen=True)
class Action:
    """The action that one caption asks for."""

    pan: str
    look: int
    heading: str

    @classmethod
    def random(cls, rng: np.random.Generator) -> "Action":
        look = ABSENT if rng.random() < 0.2 else int(rng.integers(len(LOOKS)))
        return cls(list(DIRECTIONS)[rng.integers(4)], look, list(HEADINGS)[rng.integers(4)])


def hiding_clips(rng: np.random.Generator, blocks: int = CLIP_BLOCKS, cluttered: bool = False) -> tuple[Clip, Clip]:
    """Return a clip that hides four shapes, and the same clip as it would be if they came back in each block.

    In the first, each shape is seen in one block of its own, in its own quarter of the frame, and the blocks
    after the fifth show none. In the second, each block shows all the shapes that the first showed before that block.
    A cluttered ground has flat, bright patches, which pass out of view and must not come back.
    """
    corners = corners_in_quarters(rng)
    looks = rng.integers(len(LOOKS), size=MOST_THINGS)
    shown_in = rng.choice(CLIP_BLOCKS - 2, MOST_THINGS, replace=False)
    ground = Ground.cluttered(rng) if cluttered else Ground.random(rng)
    camera = camera_path(rng, [Action.random(rng).pan] * blocks)
    block = np.arange(blocks).repeat(BLOCK_FRAMES)[:, None]

    def showing(visible: NDArray[np.bool_]) -> Clip:
        things = np.empty((len(block), MOST_THINGS, 3), int)
        things[..., 0], things[..., 1:] = np.where(visible, looks, ABSENT), corners
        return Clip(ground, camera, things, (HIDING_CAPTION,) * blocks)

    return showing(block == shown_in), showing(block > shown_in)
