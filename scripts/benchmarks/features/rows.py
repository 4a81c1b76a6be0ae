"""The features that are timed. Each is a row, with the row that it is compared with."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from inference.errors import require

PROMPT, NEXT_PROMPT = "a red circle moves right", "a blue square moves left"
"""Every built-in text encoder knows their words."""
STRENGTH = 0.6
BUDGETED = ("window", "importance", "novelty", "merge", "digest", "offscreen", "gated_delta", "archive")
PAIRWISE = ("novelty", "merge", "digest")
QUICK_CALIBRATION = ("quant.prompts=[]", "quant.size=64", "quant.steps=4")


@dataclass(frozen=True, eq=False)
class Row:
    """A row's name is its first override, unless it is a cue or restyling."""

    name: str
    overrides: Sequence[str] = ()
    cue: dict[str, Any] = field(default_factory=dict)
    """The prompt and the options of a cue that is given while the video is made."""
    has_budget: bool = False
    """Whether it is given the tokens that the default reads as its `kv.budget`."""
    restyles: bool = False
    decodes: bool = False
    """Whether it is about the decoder. It then has a VAE of the released size, and Python times decoding alone."""


def _setting(*overrides: str, decodes: bool = False) -> Row:
    return Row(overrides[0], overrides, decodes=decodes)


DEFAULT, OWN_DECODER = Row("default"), _setting("vae=model", decodes=True)
ROWS = (
    DEFAULT,
    *(Row(f"kv={method}", [f"kv={method}"], has_budget=True) for method in BUDGETED),
    *(Row(f"kv={method} kv.bands=6", [f"kv={method}", "kv.bands=6"], has_budget=True) for method in PAIRWISE),
    *(_setting(f"kv.bits={bits}") for bits in (8, 4, 2)),
    *(_setting(f"kv.positions={rule}") for rule in ("slot", "absolute")),
    *(_setting(f"attention={name}") for name in ("sparse", "sdpa", "flash", "sage")),
    *(_setting(f"quant={scheme}", *QUICK_CALIBRATION) for scheme in ("int8", "fp8", "int4")),
    _setting("model.dtype=float32"),
    Row("cue=prompt", cue={"prompt": NEXT_PROMPT}),
    Row("cue=blend", cue={"prompt": NEXT_PROMPT, "blend": 2}),
    Row("cue=cut", cue={"prompt": NEXT_PROMPT, "cut": True}),
    Row("cue=seed", cue={"seed": 7}),
    Row("restyle", restyles=True),
    _setting("vae=tiny", decodes=True),
)


def _matching(patterns: Sequence[str]) -> set[str]:
    names, found = [row.name for row in ROWS], set[str]()
    for pattern in patterns:
        matches = {name for name in names if fnmatchcase(name, pattern)}
        require(matches, f"No row is called {pattern}. Choose from {', '.join(names)}.")
        found |= matches
    return found


def chosen_rows(wanted: Sequence[str], unwanted: Sequence[str]) -> list[Row]:
    """Return the rows whose names match a wanted pattern, such as `kv=*`, and no unwanted one."""
    names = _matching(wanted) - _matching(unwanted)
    return [row for row in ROWS if row.name in names]
