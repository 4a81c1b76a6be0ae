"""`kv=importance`: FlowCache's scores."""

import math
from dataclasses import dataclass
from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor

from inference.core.settings import Settings
from inference.errors import require, require_choice, require_number, warn_if
from inference.kernels.products import linear
from inference.kv.eviction import Candidates, Evicting
from inference.kv.nearest import block_rows

UNITS = ("token", "frame", "chunk")
WEIGHTINGS = ("no_weight", "hard_code", "exponential", "polynomial", "upper_convex_polynomial", "gaussian")
LAST_QUERIES = 50
POOLING_WIDTH = 7
CACHED_SCORES = 2**18
"""A CPU takes the softmax of so many scores at a time, which stay in its cache."""


def attention_received(queries: Tensor, keys: Tensor) -> Tensor:
    """Return the attention [KV heads, keys] that each key gets, on average over the queries.

    A query's attention is the softmax of the largest logit among the query heads that share the KV head.
    """
    heads, length, size = keys.shape
    groups = queries.unflatten(0, (heads, -1))
    received = keys.new_zeros(heads, length, dtype=torch.float32)
    for total, group, own in zip(received, groups, keys, strict=True):
        for block in group.split(block_rows(keys, len(group) * length), dim=1):
            by_head = linear(block.flatten(0, 1), own).unflatten(0, block.shape[:2])  # a batch would copy the keys
            logits = reduce(torch.maximum, by_head)
            for some in logits.split(max(1, CACHED_SCORES // length) if keys.is_cpu else len(logits)):
                total += some.float().mul_(size**-0.5).softmax(1).sum(0)
    return received / queries.shape[1]


def redundancy(keys: Tensor) -> Tensor:
    """Return the softmax of each key's mean cosine with the others, [KV heads, keys]."""
    units = (F.normalize(own.float(), dim=-1) for own in keys)
    with_all = torch.stack([unit @ unit.sum(0) for unit in units])
    mean_with_others = (with_all - 1) / keys.shape[1]
    return mean_with_others.softmax(1)


@dataclass(frozen=True, kw_only=True)
class Importance(Evicting):
    """This method scores a token by the attention that it gets, less its redundancy (FlowCache, arXiv 2602.10825).

    Unlike upstream, it keeps the survivors in time order and scores in blocks.
    """

    strategy: str = "token"
    """Whether single tokens, whole frames or whole chunks are kept."""
    granularity: str = "frame"
    """Whether the queries are a run's last 50 tokens, its last frame or all of it."""
    mix_lambda: float = 0.07
    weighting: str = "no_weight"
    power: float = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        require_choice("kv.strategy", self.strategy, UNITS)
        require_choice("kv.granularity", self.granularity, UNITS)
        require_choice("kv.weighting", self.weighting, WEIGHTINGS)
        mixes = isinstance(self.mix_lambda, int | float) and 0 <= self.mix_lambda <= 1
        require(mixes, f"kv.mix_lambda={self.mix_lambda} must be a number from 0 to 1, such as 0.07.")
        require_number("kv.power", self.power, 0.001, 1000)
        whole = self.strategy == "token" or self.allocation != "heads"
        require(whole, f"kv.allocation=heads cannot keep a {self.strategy} whole. Use kv.strategy=token.")
        warn_if(
            self.weighting != "no_weight" and self.strategy != "token",
            f"kv.weighting={self.weighting} has no effect with kv.strategy={self.strategy}. Use kv.strategy=token.",
        )
        warn_if(
            self.power != Importance.power and "polynomial" not in self.weighting,
            f"kv.power={self.power} has no effect with kv.weighting={self.weighting}. Use a polynomial weighting.",
        )

    @staticmethod
    def _unit_tokens(unit: str, settings: Settings) -> int:
        return {"token": 1, "frame": settings.geometry.frame_tokens, "chunk": settings.geometry.chunk_tokens}[unit]

    def query_tokens(self, settings: Settings) -> int:
        return LAST_QUERIES if self.granularity == "token" else self._unit_tokens(self.granularity, settings)

    def limit_tokens(self, settings: Settings) -> int:
        size = self._unit_tokens(self.strategy, settings)
        limit = self.budget_tokens(settings) // size * size
        require(
            limit,
            f"kv.budget={self.budget} is less than one {self.strategy}, which kv.strategy={self.strategy} keeps "
            "whole. Raise the budget, or use kv.strategy=token.",
        )
        return limit

    def _weighted(self, scores: Tensor, chunk_tokens: int) -> Tensor:
        """Return the scores weighted by each token's place in the history, as `weighting` says."""
        length = scores.shape[1]
        index = torch.arange(length, device=scores.device)
        p = index / (length - 1)
        match self.weighting:
            case "hard_code":
                return scores - 2 * scores.amax(1, keepdim=True) * (index < chunk_tokens)
            case "exponential":
                return scores * (0.1 + 0.9 * torch.expm1(-2 * p) / math.expm1(-2))
            case "polynomial":
                return scores * (0.1 + 0.9 * p**self.power)
            case "upper_convex_polynomial":
                return scores * 2 * (1 - (1 - p) ** self.power)
            case "gaussian":
                bell = torch.exp(-8 * (index / length) ** 2)
                return scores * (0.1 + 0.9 * (bell - bell[-1]) / (1 - bell[-1]))
        return scores

    def score(self, tokens: Candidates) -> Tensor:
        assert tokens.queries is not None
        received = attention_received(tokens.queries, tokens.keys)
        importance = F.max_pool1d(received, POOLING_WIDTH, stride=1, padding=POOLING_WIDTH // 2)
        scores = self.mix_lambda * importance - (1 - self.mix_lambda) * redundancy(tokens.keys)
        if self.strategy == "token":
            return self._weighted(scores - scores.amin(1, keepdim=True), tokens.geometry.chunk_tokens)
        size = self._unit_tokens(self.strategy, tokens.settings)
        return scores.unflatten(1, (-1, size)).mean(2).repeat_interleave(size, dim=1)
