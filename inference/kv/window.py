"""`kv=window`: the baseline that every other method has to beat."""

from dataclasses import dataclass

import torch
from torch import Tensor

from inference.core.settings import Settings
from inference.errors import require
from inference.kv.amount import read_amount
from inference.kv.eviction import Candidates, Evicting


@dataclass(frozen=True, kw_only=True)
class Window(Evicting):
    """This method keeps the newest tokens, and may keep the first ones as sinks (StreamingLLM, arXiv 2309.17453)."""

    sinks: float | str = 0
    """The part of the budget that stays with the video's start, in the same units."""

    def __post_init__(self) -> None:
        super().__post_init__()
        read_amount("kv.sinks", self.sinks)

    def query_tokens(self, settings: Settings) -> int:
        return 0

    def check(self, settings: Settings) -> None:
        super().check(settings)
        require(
            self.tokens_in("kv.sinks", self.sinks, settings) < self.budget_tokens(settings),
            f"kv.sinks={self.sinks} takes all of kv.budget={self.budget}. Use fewer sinks, or a larger budget.",
        )

    def score(self, tokens: Candidates) -> Tensor:
        first = tokens.positions.min()  # this is 0 unless the history has been restarted
        is_sink = tokens.positions < first + self.tokens_in("kv.sinks", self.sinks, tokens.settings)
        return tokens.positions.masked_fill(is_sink, torch.iinfo(torch.int64).max)
