"""Train the transformer by flow matching, with a noise level for each block.

A clip goes through it twice side by side: as the history, and as the noisy blocks that attend to that history.
"""

import random
from dataclasses import dataclass

import torch
from torch import Tensor

from inference.worlds.micro_wan.scenes import CLIP_BLOCKS
from scripts.training.micro_wan.clips import SHARES, Latents
from scripts.training.micro_wan.transformer import Slots, Transformer, Weights
from scripts.training.optimiser import Optimiser

HISTORY_BLOCKS = CLIP_BLOCKS - 1
SHIFT = 2.5
EMPTY_CAPTIONS = 2
"""The last captions are the empty text, and padding alone."""


@dataclass(frozen=True)
class Sight:
    """A sight says which blocks of a batch each one attends to, and which of them are learned from."""

    sinks: int = 1
    recent: int = 2
    """The earlier blocks that a block sees besides the sinks."""
    refreshed: range = range(0)
    """The blocks that a change of prompt runs again together, under the new caption."""
    first_target: int = 0

    @classmethod
    def random(cls, kind: str) -> "Sight":
        if kind == "hiding":
            return cls(recent=CLIP_BLOCKS) if random.random() < 0.9 else cls()
        windows = {(1, 2): 10, (1, CLIP_BLOCKS): 3, (1, 1): 2, (0, 1): 1, (0, 2): 1, (0, 3): 1}
        ((sinks, recent),) = random.choices(list(windows), list(windows.values()))
        if random.random() > 0.3:
            return cls(sinks, recent, first_target=2 if kind == "cut" else 0)
        switch = random.choice([4, 4, 5] if kind == "cut" else [1, 2, 3, 4, 5])
        first = switch - 3 if kind == "cut" or switch > 4 else 0
        return cls(sinks, recent, range(first, switch), first_target=switch)

    def earlier(self, block: int) -> list[int]:
        return [other for other in range(block) if other < self.sinks or other >= block - self.recent]

    def history_sees(self, block: int) -> list[int]:
        if block in self.refreshed:
            return sorted({*range(self.sinks), *self.refreshed})
        return [*self.earlier(block), block]


@dataclass(frozen=True)
class Context:
    """All that the noisy blocks of a batch are conditioned on. Tensors are [blocks, clips, ...]."""

    history: Tensor
    history_sigmas: Tensor
    captions: Tensor
    sight: Sight

    def velocity(self, transformer: Transformer, weights: Weights, noisy: Tensor, sigmas: Tensor) -> Tensor:
        """Return the velocity of each noisy block."""
        sight, history, targets = self.sight, range(HISTORY_BLOCKS), range(CLIP_BLOCKS)
        told = [sight.refreshed.stop if block in sight.refreshed else block for block in history]
        slots = Slots(
            tokens=torch.cat([self.history[:HISTORY_BLOCKS], noisy]),
            sigmas=torch.cat([self.history_sigmas[:HISTORY_BLOCKS], sigmas]),
            captions=torch.stack([self.captions[block] for block in (*told, *targets)]),
            blocks=[*history, *targets],
            sees=[*map(sight.history_sees, history), *([*sight.earlier(b), HISTORY_BLOCKS + b] for b in targets)],
        )
        return transformer(weights, slots)[0][HISTORY_BLOCKS:]


def chance(share: float, like: Tensor) -> Tensor:
    return torch.rand(like.shape, device=like.device) < share


def random_sigmas(captions: Tensor, least: float = 0, most: float = 1) -> Tensor:
    """Return a share of noise for each block of each clip, with more of them high than low."""
    shares = torch.empty(captions.shape, device=captions.device).uniform_(least, most)
    return SHIFT * shares / (1 + (SHIFT - 1) * shares)


def noised(tokens: Tensor, sigmas: Tensor) -> Tensor:
    return tokens.lerp(torch.randn_like(tokens), sigmas[..., None, None])


def noisy_context(history: Tensor, captions: Tensor, sight: Sight, share: float) -> Context:
    """Return a context in which a share of the clips have a noisy history, as a staggered sampler gives."""
    sigmas = random_sigmas(captions) * chance(0.75, captions)
    sigmas = torch.where(chance(0.5, captions[0]), sigmas.sort(dim=0).values, sigmas) * chance(share, captions[0])
    return Context(noised(history, sigmas), sigmas, captions, sight)


def flow_loss(transformer: Transformer, weights: Weights, context: Context, targets: Tensor, sigmas: Tensor) -> Tensor:
    noise = torch.randn_like(targets)
    velocity = context.velocity(transformer, weights, targets.lerp(noise, sigmas[..., None, None]), sigmas)
    return (velocity - (noise - targets))[context.sight.first_target :].square().mean()


def random_kind() -> str:
    return random.choices(list(SHARES), list(SHARES.values()))[0]


def batch_loss(transformer: Transformer, weights: Weights, clips: Latents, kind: str) -> Tensor:
    """Return the loss on some clips, of which some lose their caption and some get a slightly spoiled history."""
    each_clip, count = clips.captions[0], len(transformer.caption_rows)
    empty = torch.randint_like(each_clip, count - EMPTY_CAPTIONS, count)
    captions = torch.where(chance(0 if kind == "hiding" else 0.1, each_clip), empty, clips.captions)
    amount = 0.25 * torch.rand(each_clip.shape, device=each_clip.device) * chance(0.5, each_clip)
    history = clips.history + amount[:, None, None] * torch.randn_like(clips.history)
    context = noisy_context(history, captions, Sight.random(kind), share=0.3)
    sigmas = random_sigmas(captions).masked_fill(chance(0.06, captions), 1)
    return flow_loss(transformer, weights, context, clips.targets, sigmas)


def is_hidden(name: str) -> bool:
    return name.startswith("blocks.")


def train_flow(
    transformer: Transformer, weights: Weights, clips: dict[str, Latents], batch: int, minutes: float, rate: float
) -> None:
    optimiser = Optimiser(weights, is_hidden, minutes, rate)
    while not optimiser.done:
        kind = random_kind()
        optimiser.step(batch_loss(transformer, weights, clips[kind].sample(batch), kind))
