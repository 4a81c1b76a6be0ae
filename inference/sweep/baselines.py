"""The plain ways to save as much: fewer steps for FLOPs, and a window or the model's own reach for KV bytes."""

import json
import math
from dataclasses import replace

from inference.errors import InputError
from inference.kv.amount import read_amount
from inference.sweep.checks import check_setting
from inference.sweep.grid import Composer
from inference.sweep.results import EQUAL_COST
from inference.sweep.setting import LOSSY, REALTIME, Entry, Setting, lossy_groups, without
from inference.sweep.work import planned_flops, step_counts

STORAGE_KEYS = ("budget", "bits", "offload", "positions")
"""The keys of `kv` that pass from a method to its window."""
SKIPPING = frozenset(("reuse", "attention", "denoiser"))
"""The groups whose methods save FLOPs for their own sake, as KV methods do not."""


def _with_steps(entry: Entry, plain: Setting, steps: int | None, composer: Composer) -> Entry | None:
    if steps is None:
        return None
    overrides = [*without(plain.overrides, "num_inference_steps"), f"num_inference_steps={steps}"]
    return replace(entry, setting=composer(overrides))


def _fewer_steps(entry: Entry, own: float, exact: float, composer: Composer) -> Entry | None:
    """The fewest plain steps that save no more FLOPs than the entry did. None if that is all of them."""
    history = ["kv=full"] if entry.setting.sees_all and entry.compares else []
    plain = composer([*without(entry.reference.overrides, *lossy_groups(entry.reference.overrides)), *history])
    # The planner knows neither the prompt nor the prefix. The first skews a difference, the second a share.
    planned = planned_flops(plain.settings)
    least = min(planned - (exact - own), planned * own / exact) / EQUAL_COST
    enough = (
        steps
        for steps in step_counts(plain.settings)[:-1]
        if planned_flops(replace(plain.settings, num_inference_steps=steps)) >= least
    )
    return _with_steps(entry, plain, next(enough, None), composer)


def _with_kv(entry: Entry, choice: str, composer: Composer) -> Setting:
    """The entry's setting with another `kv`. A preset that chooses its own goes too."""
    rest = without(entry.setting.overrides, "kv")
    return composer([*(without(rest, *LOSSY) if composer(rest).sees_all else rest), f"kv={choice}"])


def _window(entry: Entry, composer: Composer) -> Entry:
    """A window without sinks, of the entry's budget and bits."""
    plain, own = _with_kv(entry, "window", composer), entry.setting.settings.kv
    keys = set(STORAGE_KEYS)
    if entry.setting.chooses_reads:  # it offloads what it does not read, and a window holds nothing of that kind
        keys.remove("offload")
    sizes = [
        f"kv.{key}={own[key] if isinstance(own[key], str) else json.dumps(own[key])}"
        for key, default in plain.settings.kv.items()
        if key in keys and key in own and (key == "budget" or own[key] != default)
    ]
    return replace(entry, setting=composer([*plain.overrides, *sizes]))


def _sized(entry: Entry, window: Setting, budget: str, composer: Composer) -> Entry | None:
    """None if no window can be that small."""
    setting = composer([*without(window.overrides, "kv.budget"), f"kv.budget={budget}"])
    try:
        check_setting(setting, runs_here=False)
    except InputError:
        return None
    return replace(entry, setting=setting)


def baselines_of(
    entry: Entry, flops: tuple[float, float], kv_bytes: float, composer: Composer
) -> list[tuple[str, Entry]]:
    """Each with its role, the closest match first. Costs are measured; `flops` are its own and its reference's."""
    setting = entry.setting
    steps: list[tuple[str, Entry | None]] = []
    windows: list[tuple[str, Entry | None]] = []
    is_realtime = REALTIME in setting.overrides
    if skips := bool(flops[0] < flops[1] and (is_realtime or SKIPPING & setting.differences(entry.reference))):
        steps.append(("fewer steps", _fewer_steps(entry, *flops, composer)))
    if is_realtime and setting.settings.num_inference_steps < entry.reference.settings.num_inference_steps:
        steps.append(
            ("fewer steps", _with_steps(entry, entry.reference, setting.settings.num_inference_steps, composer))
        )
    window = _window(entry, composer) if setting.evicts else entry
    if window.id == entry.id and setting.packs and kv_bytes:  # packing alone, which an unpacked window has to match
        windows.append(("window", _sized(entry, _with_kv(entry, "window", composer), f"{kv_bytes:.0f}B", composer)))
    elif setting.evicts:
        windows.append(("window", window))
    differs_in_kv_only = window.setting.differences(setting) <= {"kv"}
    found = [*steps, *windows] if skips and not (setting.evicts and differs_in_kv_only) else [*windows, *steps]
    if setting.evicts:
        found.append(("native", replace(entry, setting=_with_kv(entry, "native", composer))))
    return [(role, baseline) for role, baseline in found if baseline]


def dearer(role: str, baseline: Entry, times: float, composer: Composer) -> Entry | None:
    """The baseline to try in place of one whose setting measured `times` its cost."""
    plain, settings = baseline.setting, baseline.setting.settings
    if role == "fewer steps":
        more = (n for n in step_counts(baseline.reference.settings)[:-1] if n > settings.num_inference_steps)
        return _with_steps(baseline, plain, next(more, None), composer)
    if role != "window":
        return None
    number, unit = read_amount("kv.budget", settings.kv["budget"])
    size = math.ceil(number * times * (settings.geometry.chunk_tokens if unit == "chunks" else 1))
    return _sized(baseline, plain, f"{size}{'B' if unit == 'bytes' else 'tokens'}", composer)
