"""Slot positions: the frames that are kept move up, in order, until they lie just before the run that reads them.

Rotary attention depends only on distances, so the run itself stays where it is. Keys are stored as they were made and
moved as they are read, which takes one rotation however long the video is.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from inference.core.components import TokenPositions

Shift = int | Tensor
"""The latent frames by which a block's keys are moved: one number, or a tensor [1 or KV heads, tokens]."""


class Slots(NamedTuple):
    """The frames into which a run's history is moved."""

    oldest: int
    """The frame at the greatest distance that the model was trained on. Any further frames share it."""
    end: int
    """The frame after the newest."""


def as_tensor(positions: TokenPositions, device: torch.device) -> Tensor:
    """Return token positions as [1 or KV heads, tokens]."""
    if isinstance(positions, range):
        return torch.arange(positions.start, positions.stop, device=device)[None]
    return positions


def whole_frame_shifts(blocks: Sequence[range], slots: Slots) -> list[int] | None:
    """Return the shift of each block of whole frames, or None if there are more frames than slots."""
    shifts, end = [], slots.end
    for frames in reversed(blocks):
        shifts.append(end - frames.stop)
        end -= len(frames)
    return shifts[::-1] if end >= slots.oldest else None


def slot_shifts(
    positions: Sequence[TokenPositions], frame_tokens: int, slots: Slots, device: torch.device
) -> Sequence[Shift]:
    """Return the shift that takes each block's tokens to their slots. The blocks come oldest first."""
    ranges = [block for block in positions if isinstance(block, range)]
    if len(ranges) == len(positions):
        frame_ranges = [range(block.start // frame_tokens, block.stop // frame_tokens) for block in ranges]
        if (shifts := whole_frame_shifts(frame_ranges, slots)) is not None:
            return shifts
    tensors = [as_tensor(block, device) for block in positions]
    heads = max(map(len, tensors))
    frames = torch.cat([block.expand(heads, -1) for block in tensors], dim=1) // frame_tokens
    rank = frames.diff(dim=1, prepend=frames[:, :1]).ne(0).cumsum(1)
    slot = slots.end - 1 - (rank[:, -1:] - rank)
    slot = slot.clamp_min(min(slots.oldest, slots.end - 1))
    return (slot - frames).split([block.shape[1] for block in tensors], 1)
