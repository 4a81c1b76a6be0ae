"""The weights that micro_wan's training starts from.

A model finds out slowly by itself that a token's neighbours matter. So most heads start out looking at one place
nearby, through the biases of their queries and keys, which the rotary positions turn.
"""

import random

import torch

from inference.families.wan.layout import WanLayout
from inference.families.wan.rotary import frequencies
from inference.families.wan.shape import PATCH
from scripts.training.micro_wan.transformer import SHAPE, Weights

SPACE_PAIRS = SHAPE.head_size // 6
TIME_PAIRS = SHAPE.head_size // 2 - 2 * SPACE_PAIRS
AXES = {"time": (0, TIME_PAIRS), "row": (TIME_PAIRS, SPACE_PAIRS), "column": (TIME_PAIRS + SPACE_PAIRS, SPACE_PAIRS)}
"""The first of a head's channel pairs that turns with each axis, and their number."""
PULLS = {"time": (1.2, 2.5), "row": (2.5, 7.0), "column": (2.5, 7.0)}
"""The most that an axis's two fastest pairs add to an attention logit."""
BIAS = 2.8
USUAL_RMS = 1.3
"""About what the norm divides queries and keys by, once they have these biases."""


def _shapes() -> dict[str, tuple[int, ...]]:
    layout = WanLayout(SHAPE)
    shapes = {tensor.name: tensor.shape for tensor in layout.outer_tensors(torch.float32)}
    for layer in range(SHAPE.num_layers):
        shapes |= {tensor.name: tensor.shape for tensor in layout.small_tensors(layer, torch.float32)}
        for linear in layout.linears(layer):
            shapes[f"{linear.name}.weight"] = (linear.outputs, linear.inputs)
            shapes[f"{linear.name}.bias"] = (linear.outputs,)
    return shapes


def _aim(weights: Weights, attention: str, head: int, axis: str, offset: float) -> None:
    """Make a head prefer the keys that lie `offset` from its query along an axis."""
    first_pair, pairs = AXES[axis]
    rates = frequencies(pairs, torch.device("cpu"))
    for pair, pull in enumerate(PULLS[axis]):
        start = head * SHAPE.head_size + 2 * (first_pair + pair)
        channels = slice(start, start + 2)
        for part, angle in [("q", offset * rates[pair]), ("k", torch.zeros(()))]:
            weights[f"{attention}.{part}.bias"][channels] = BIAS * torch.stack([angle.cos(), angle.sin()])
            weights[f"{attention}.{part}.weight"][channels] *= 0.1
            weights[f"{attention}.norm_{part}.weight"][channels] = (
                (pull * SHAPE.head_size**0.5) ** 0.5 * USUAL_RMS / BIAS
            )


def _offsets(layer: int, head: int) -> dict[str, float]:
    """Return where a head looks. A layer's last head looks everywhere, or at its own place in every frame."""
    if head == SHAPE.num_heads - 1:
        return {"row": 0, "column": 0} if layer % 2 else {}
    return {"time": -head * random.uniform(0.7, 1.3), "row": random.gauss(0, 0.4), "column": random.gauss(0, 0.4)}


def new_weights() -> Weights:
    """Return weights with which each layer starts as the identity."""
    weights = {}
    for name, shape in _shapes().items():
        is_last = name.endswith((".o.weight", "ffn.2.weight", "head.weight", "projection.1.weight"))
        if name.endswith(("bias", "modulation")) or is_last:
            weights[name] = torch.zeros(shape)
        elif "norm" in name:
            weights[name] = torch.ones(shape)
        else:
            weights[name] = torch.randn(shape) / shape[1] ** 0.5
    weights["patch_embedding.weight"] /= PATCH
    for layer in range(SHAPE.num_layers):
        weights[f"blocks.{layer}.modulation"][0, [2, 5]] = 1  # the two gates
        for head in range(SHAPE.num_heads):
            for axis, offset in _offsets(layer, head).items():
                _aim(weights, f"blocks.{layer}.self_attn", head, axis, offset)
    return weights
