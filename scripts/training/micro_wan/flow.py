"""Train the transformer by flow matching, with a noise level for each block."""

from collections.abc import Iterator

import torch
from torch import Tensor

from scripts.training.micro_wan.examples import Examples, chance, random_sigmas, staggered, without_captions
from scripts.training.micro_wan.transformer import Transformer, Weights
from scripts.training.optimiser import Optimiser

EXAMPLES_IN_A_STEP = 2
FIRST_WHOLE_SHARE, LAST_WHOLE_SHARE = 0.1, 0.9
"""The share of the examples that have the whole frame, which grows as training goes on."""


def flow_loss(transformer: Transformer, weights: Weights, examples: Examples, whole_share: float) -> Tensor:
    example = examples.draw(whole_share)
    kind, context, targets, _ = example
    if kind != "hiding":
        context = staggered(without_captions(context, 0.1, len(transformer.caption_rows)), 0.15)
    captions = context.target_captions
    sigmas = random_sigmas(captions).masked_fill(chance(0.08, captions), 1)
    noise = torch.randn_like(targets)
    slots = context.slots(targets.lerp(noise, sigmas[..., None, None]), sigmas)
    velocities = transformer.velocities(weights, slots, context.past(transformer, weights))
    return example.error(velocities, noise - targets)


def train_flow(
    transformer: Transformer, weights: Weights, examples: Examples, minutes: float, rate: float
) -> Iterator[int]:
    """Yield the number of steps after each one."""
    optimiser = Optimiser(weights, lambda name: name.startswith("blocks."), minutes, rate)
    while not optimiser.done:
        whole_share = FIRST_WHOLE_SHARE + (LAST_WHOLE_SHARE - FIRST_WHOLE_SHARE) * optimiser.progress
        losses = [flow_loss(transformer, weights, examples, whole_share) for _ in range(EXAMPLES_IN_A_STEP)]
        optimiser.step(torch.stack(losses).mean())
        yield optimiser.steps
