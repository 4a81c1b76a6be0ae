"""The changes of settings that would save time on a card, and still fit it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from inference.errors import InputError
from inference.job import Job
from inference.planning.cards import Card
from inference.planning.memory import Memory, estimate_memory
from inference.planning.timing import card_rates, estimate_time
from inference.planning.work import count_work
from inference.support.resources import bundled

Replan = Callable[[Sequence[str]], Job]
"""The job with further overrides."""

EXACT = ("compile=true", "offload=false", "kv.offload=false")
WORTH_NAMING = 0.95


class Faster(NamedTuple):
    overrides: tuple[str, ...]
    seconds: float

    @property
    def same_video(self) -> bool:
        return set(self.overrides) <= set(EXACT)


def seconds_on(card: Card, job: Job) -> float:
    return estimate_time(job, card_rates(job, card)).total


def faster_options(job: Job, card: Card, replan: Replan, fits: Callable[[Memory], bool]) -> list[Faster]:
    """Each change by itself, slowest first, and then the best of each key together. Unknown savings are left out."""
    limit = WORTH_NAMING * seconds_on(card, job)

    def tried(*overrides: str) -> list[Faster]:
        try:
            changed = replan(overrides)
            work = count_work(changed)
        except InputError:  # it does not go with this model
            return []
        seconds = seconds_on(card, changed)
        return (
            [Faster(overrides, seconds)]
            if work.runs_exact and seconds < limit and fits(estimate_memory(changed, work))
            else []
        )

    settings = job.settings
    changes = [f"preset={file.stem}" for file in sorted((bundled("configs") / "preset").glob("*.yaml"))]
    changes += ["quant=fp8", "quant=int8", "quant=none", "vae=tiny"]
    changes += [
        one for one, on in zip(EXACT, (not settings.compile, settings.offload, job.kv.offload), strict=True) if on
    ]
    found = sorted((option for change in changes for option in tried(change)), key=lambda option: -option.seconds)
    best = {option.overrides[0].partition("=")[0]: option.overrides[0] for option in found}
    return found + (tried(*best.values()) if len(best) > 1 else [])
