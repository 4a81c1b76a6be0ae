"""Train a LoRA with which the flow model samples in a few steps, on histories that it made itself.

The loss is that of distribution matching (arXiv 2405.14867). A critic learns to denoise what the few-step model
draws, and the model moves its drawings from the critic's estimate towards the flow model's.
"""

import random
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from inference.worlds.micro_wan.scenes import CLIP_BLOCKS
from scripts.training.micro_wan.clips import Latents
from scripts.training.micro_wan.flow import (
    HISTORY_BLOCKS,
    Context,
    Sight,
    chance,
    flow_loss,
    is_hidden,
    noised,
    noisy_context,
    random_sigmas,
)
from scripts.training.micro_wan.transformer import KeysAndValues, Slots, Transformer, Weights
from scripts.training.optimiser import Optimiser

RANK = 16
ADAPTED = ("self_attn.q", "self_attn.k", "self_attn.v", "self_attn.o", "cross_attn.o", "ffn.0", "ffn.2")
ALSO_ADAPTED = ("time_projection.1", "head.head")
SAMPLERS = ((1, 0.9375, 5 / 6, 0.625), (1, 5 / 6), (1, 0.9375, 5 / 6, 0.625), (1, 0.625))
"""The noise levels of Wan's four steps, and of two pairs of them. Rollouts take turns."""
KINDS = ("pan", "cut", "pan", "cut", "hiding")
CRITIC_STEPS = 3
CRITIC_RATE = 7e-4
MOMENTUM = 0.5
"""More would make the model and its critic chase each other in circles."""
BATCHES_PER_ROLLOUT = HISTORY_BLOCKS + CLIP_BLOCKS
"""One block of so many batches has the shape of one batch's slots, so nothing is compiled twice."""


def new_lora(weights: Weights) -> Weights:
    lora = {}
    for name, weight in weights.items():
        linear = name.removesuffix(".weight")
        if linear.endswith((*ADAPTED, *ALSO_ADAPTED)):
            outputs, inputs = weight.shape
            lora[f"{linear}.lora_A.weight"] = torch.randn(RANK, inputs) / inputs**0.5
            lora[f"{linear}.lora_B.weight"] = torch.zeros(outputs, RANK)
    return lora


def merged(weights: Weights, lora: Weights) -> Weights:
    result = dict(weights)
    for name, down in lora.items():
        if name.endswith(".lora_A.weight"):
            linear = name.removesuffix(".lora_A.weight")
            result[f"{linear}.weight"] = weights[f"{linear}.weight"].addmm(lora[f"{linear}.lora_B.weight"], down)
    return result


def detached(weights: Weights) -> Weights:
    return {name: weight.detach() for name, weight in weights.items()}


class Rollout(NamedTuple):
    """Sampled clips, with the input of one of each block's steps. Tensors are [blocks, clips, ...]."""

    history: Tensor
    captions: Tensor
    noisy: Tensor
    sigmas: Tensor


@torch.no_grad()
def roll_out(
    transformer: Transformer, weights: Weights, clips: Latents, given: Tensor, sight: Sight, levels: tuple[float, ...]
) -> Rollout:
    """Sample each block as the product does. A clip's first `given` blocks enter the history as they are in `clips`."""
    past: list[KeysAndValues] = []
    history, inputs, input_sigmas = [], [], []
    for block, (real, captions) in enumerate(zip(clips.history.split(1), clips.captions.split(1), strict=True)):
        sees, clean = [[*sight.earlier(block), block]], torch.zeros_like(real)
        zeros = torch.zeros(captions.shape, device=captions.device)
        kept, kept_sigmas = clean, zeros
        for step, level in enumerate(levels):
            sigmas = zeros + level
            noisy = noised(clean, sigmas)
            clean = noisy - level * transformer(weights, Slots(noisy, sigmas, captions, [block], sees), past)[0]
            keeps = chance(1 / (step + 1), captions)  # so that each step is as likely to be the one kept
            kept, kept_sigmas = (
                torch.where(keeps[..., None, None], noisy, kept),
                torch.where(keeps, sigmas, kept_sigmas),
            )
        clean = torch.where((block < given)[:, None, None], real, clean)
        past.append(transformer(weights, Slots(clean, zeros, captions, [block], sees), past)[1])
        history.append(clean)
        inputs.append(kept)
        input_sigmas.append(kept_sigmas)
    return Rollout(torch.cat(history), clips.captions, torch.cat(inputs), torch.cat(input_sigmas))


def _carried_on(clips: Latents, earlier: Rollout) -> Latents:
    """Return clips of which most begin with an earlier rollout's first block and its last two, and so grow old."""
    carries, history, captions = chance(0.85, clips.captions[0]), clips.history.clone(), clips.captions.clone()
    for block, source in enumerate([0, -2, -1]):
        history[block] = torch.where(carries[:, None, None], earlier.history[source], history[block])
        captions[block] = torch.where(carries, earlier.captions[source], captions[block])
    captions[3:] = torch.where(carries & chance(0.6, carries), captions[2], captions[3:])
    return Latents(history, history, captions)


class Distillation:
    """Holds the flow model's weights, the LoRA and the critic."""

    def __init__(self, transformer: Transformer, weights: Weights, lora: Weights) -> None:
        self.transformer, self.weights, self.lora = transformer, weights, lora
        self.critic = {name: weight.detach().clone().requires_grad_() for name, weight in weights.items()}

    def rollouts(self, kind: str, pool: Latents, batch: int) -> Iterator[Rollout]:
        """Yield batches without end, and sample more with the LoRA as it then is whenever they run out."""
        rollout, sight = None, Sight(recent=CLIP_BLOCKS) if kind == "hiding" else Sight()
        while True:
            for levels in SAMPLERS:
                clips = pool.sample(batch * BATCHES_PER_ROLLOUT)
                if kind == "pan":
                    given = torch.randint_like(clips.captions[0], 1, 4) * chance(0.25, clips.captions[0])
                else:
                    given = torch.full_like(clips.captions[0], CLIP_BLOCKS if kind == "hiding" else 3)
                if kind == "cut" and rollout is not None:
                    clips = _carried_on(clips, rollout)
                weights = detached(merged(self.weights, self.lora))
                rollout = roll_out(self.transformer, weights, clips, given, sight, levels)
                for fields in zip(*(field.split(batch, dim=1) for field in rollout), strict=True):
                    yield Rollout(*fields)

    def draw(self, rollout: Rollout, sight: Sight) -> Tensor:
        """Take the rollout's kept steps again with gradients, and return the blocks that they predict."""
        context = Context(rollout.history, torch.zeros_like(rollout.sigmas), rollout.captions, sight)
        velocity = context.velocity(self.transformer, merged(self.weights, self.lora), rollout.noisy, rollout.sigmas)
        return rollout.noisy - rollout.sigmas[..., None, None] * velocity

    def matching_loss(self, drawn: Tensor, context: Context) -> Tensor:
        with torch.no_grad():
            sigmas = random_sigmas(context.captions, 0.02, 0.95)
            noisy = noised(drawn, sigmas)
            real, fake = (
                noisy - sigmas[..., None, None] * context.velocity(self.transformer, detached(weights), noisy, sigmas)
                for weights in (self.weights, self.critic)
            )
            target = drawn + (real - fake) / (drawn - real).abs().mean(dim=(2, 3), keepdim=True).clamp_min(0.02)
        return (drawn - target)[context.sight.first_target :].square().mean()

    def train(self, clips: dict[str, Latents], batch: int, minutes: float, rate: float) -> Iterator[float]:
        """Yield the share of the time that has gone, after each of the LoRA's steps."""
        rollouts = {kind: self.rollouts(kind, pool, batch) for kind, pool in clips.items()}
        adapting = Optimiser(self.lora, lambda name: False, minutes, rate, momentum=MOMENTUM)
        judging = Optimiser(self.critic, is_hidden, 1.3 * minutes, CRITIC_RATE, momentum=0.8)
        while not adapting.done:
            kind = random.choice(KINDS)
            rollout, sight = next(rollouts[kind]), Sight.random(kind)
            drawn = self.draw(rollout, sight)
            contexts = [noisy_context(rollout.history, rollout.captions, sight, 0.4) for _ in range(CRITIC_STEPS + 1)]
            adapting.step(self.matching_loss(drawn, contexts.pop()))
            for context in contexts:
                sigmas = random_sigmas(rollout.captions)
                judging.step(flow_loss(self.transformer, self.critic, context, drawn.detach(), sigmas))
            yield adapting.progress
