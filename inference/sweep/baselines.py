"""The plain ways to save as much as a method does: fewer steps for FLOPs, and a window for K/V.

A baseline has all that its setting has, except the method.
"""

import json
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from inference.config.compose import instantiate
from inference.errors import InputError
from inference.kv.amount import read_amount
from inference.sweep.checks import check_setting
from inference.sweep.grid import Composer
from inference.sweep.results import EQUAL_COST
from inference.sweep.setting import REALTIME, Entry, Setting, is_under, lossy_groups, without
from inference.sweep.work import planned_flops, step_counts

SKIPPING = frozenset(("reuse", "attention", "denoiser"))
"""The groups whose methods save FLOPs for their own sake, as KV methods do not."""
KEPT_BESIDE_STEPS = ("kv", "quant", "vae")
"""The lossy groups that are no way of skipping work, and so stay in a baseline of fewer steps."""


class Baseline(NamedTuple):
    role: str
    entry: Entry


class Measured(NamedTuple):
    """The costs of an entry's videos, from which its baselines are chosen."""

    flops: float
    reference_flops: float
    kv_bytes: float = 0
    saves_kv: bool = True
    """This is False if the videos are too short for the KV method to hold or read any less than `kv=full`."""


def _written(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _passed_on(setting: Setting, choice: str, keys: Sequence[str], composer: Composer) -> list[str]:
    """Return the overrides that choose a plain `kv`, and give it the method's values for these keys.

    The values are read from the method, since a plug-in's class may have defaults that its config does not show.
    """
    method, plain = instantiate(setting.settings.kv), composer([f"kv={choice}"]).settings.kv
    values = {key: getattr(method, key, plain[key]) for key in keys}
    if values.get("budget", 1) is None:  # the model's own window, which is clearer as a number
        tokens, chunk = method.budget_tokens(setting.settings), setting.settings.geometry.chunk_tokens
        values["budget"] = f"{tokens}tokens" if tokens % chunk else tokens // chunk
    changed = (key for key, value in values.items() if value != plain[key] or key == "budget")
    return [f"kv={choice}", *(f"kv.{key}={_written(values[key])}" for key in changed)]


def _with_sinks(window: Setting, composer: Composer) -> Setting:
    """Return the window with the model's sinks. If they would leave it under a chunk, they get half of it."""
    geometry, sinks = window.settings.geometry, window.settings.family.sink_frames
    frames = instantiate(window.settings.kv).budget_tokens(window.settings) // geometry.frame_tokens
    if frames - sinks < geometry.chunk_frames:
        sinks = min(sinks, frames // 2)
    if not sinks:
        return window
    chunks, rest = divmod(sinks, geometry.chunk_frames)
    return composer([*window.overrides, f"kv.sinks={f'{sinks * geometry.frame_tokens}tokens' if rest else chunks}"])


def _window(entry: Entry, kv: Sequence[str], composer: Composer) -> Baseline | None:
    """Return the entry with a window in place of its KV method, or None if no window can be that small."""
    try:
        window = composer([*without(entry.setting.overrides, "kv"), *kv])
        check_setting(window, runs_here=False)
    except InputError:
        return None
    return Baseline("window", replace(entry, setting=_with_sinks(window, composer)))


def _window_for(entry: Entry, kv_bytes: float, composer: Composer) -> Baseline | None:
    """Return the window of the method's budget. Packing alone is held to an unpacked window of its bytes."""
    setting, window = entry.setting, None
    # A method that chooses its reads offloads what it does not read, and a window holds nothing of that kind.
    storage = ("positions",) if setting.chooses_reads else ("offload", "positions")
    if setting.evicts:
        window = _window(entry, _passed_on(setting, "window", ("budget", "bits", "cut", *storage), composer), composer)
    is_a_window = window is not None and window.entry.id == entry.id
    if kv_bytes and (window is None or (is_a_window and setting.packs)):
        keys = ("bits", *storage) if window is None and setting.evicts else storage
        kv = _passed_on(setting, "window", keys, composer)
        return _window(entry, [*kv, f"kv.budget={kv_bytes:.0f}B"], composer)
    return window


def _without_skipping(entry: Entry, window: Baseline | None, composer: Composer) -> Setting:
    """Return the entry's setting without the methods that skip work. A preset's KV method gives way to a window."""
    setting = entry.setting
    skipping = [group for group in lossy_groups(setting.overrides) if group not in KEPT_BESIDE_STEPS]
    rest = list(without(setting.overrides, *skipping))
    if setting.kv_is_presets:
        kv = [item for item in window.entry.setting.overrides if is_under(item, ["kv"])] if window else ["kv=full"]
        rest = [*without(rest, "kv"), *kv]
    alone_run = setting.settings.alone_run
    if alone_run != composer(rest).settings.alone_run and "alone_run" not in setting.settings.model.idle_keys():
        rest.append(f"alone_run={_written(alone_run)}")
    return composer(rest)


def _with_steps(entry: Entry, plain: Setting, steps: int | None, composer: Composer) -> Baseline | None:
    if steps is None:
        return None
    overrides = [*without(plain.overrides, "num_inference_steps"), f"num_inference_steps={steps}"]
    return Baseline("fewer steps", replace(entry, setting=composer(overrides)))


def _fewer_steps(entry: Entry, plain: Setting, measured: Measured, composer: Composer) -> Baseline | None:
    """Return `plain` at the fewest steps that save no more FLOPs than the entry did, or None if that is all of them."""
    # The planner knows neither the prompt nor the prefix. The first skews a difference, the second a share.
    planned, own, exact = planned_flops(entry.reference.settings), measured.flops, measured.reference_flops
    least = min(planned - (exact - own), planned * own / exact) / EQUAL_COST
    enough = (
        steps
        for steps in step_counts(entry.reference.settings)[:-1]
        if planned_flops(replace(plain.settings, num_inference_steps=steps)) >= least
    )
    return _with_steps(entry, plain, next(enough, None), composer)


def skips(entry: Entry) -> bool:
    """Return whether the setting has a method that sets out to save FLOPs."""
    return REALTIME in entry.setting.overrides or bool(SKIPPING & entry.setting.differences(entry.reference))


def baselines_of(entry: Entry, measured: Measured, composer: Composer) -> list[Baseline]:
    """Return the entry's baselines, the closest match first. A plain window is the first of its own."""
    setting, steps = entry.setting, []
    bounds_kv = (setting.evicts or setting.packs) and measured.saves_kv
    window = _window_for(entry, measured.kv_bytes, composer) if bounds_kv else None
    if skips(entry):
        plain, own_steps = _without_skipping(entry, window, composer), setting.settings.num_inference_steps
        if measured.flops < measured.reference_flops:
            steps.append(_fewer_steps(entry, plain, measured, composer))
        if REALTIME in setting.overrides and own_steps < entry.reference.settings.num_inference_steps:
            steps.append(_with_steps(entry, plain, own_steps, composer))
    if setting.kv_is_presets and any(steps):  # the preset is one method, and these steps come with its window
        return list(filter(None, steps))
    native = None
    if setting.evicts and not setting.kv_is_presets:
        kv = _passed_on(setting, "native", ("bits", "positions"), composer)
        native = Baseline("native", replace(entry, setting=composer([*without(setting.overrides, "kv"), *kv])))
    return list(filter(None, [window, *steps, native] if setting.evicts else [*steps, window]))


def dearer(baseline: Baseline, times: float, composer: Composer) -> Baseline | None:
    """Return the baseline to try in place of one whose setting measured `times` its cost."""
    role, entry = baseline
    settings = entry.setting.settings
    if role == "fewer steps":
        more = (n for n in step_counts(entry.reference.settings)[:-1] if n > settings.num_inference_steps)
        return _with_steps(entry, entry.setting, next(more, None), composer)
    if role != "window":
        return None
    number, unit = read_amount("kv.budget", settings.kv["budget"])
    size = math.ceil(number * times * (settings.geometry.chunk_tokens if unit == "chunks" else 1))
    return with_budget(baseline, f"{size}{'B' if unit == 'bytes' else 'tokens'}", composer)


def with_budget(window: Baseline, budget: str, composer: Composer) -> Baseline | None:
    """Return the window at another budget, or None if no window can be that small."""
    kv = [item for item in without(window.entry.setting.overrides, "kv.budget", "kv.sinks") if is_under(item, ["kv"])]
    return _window(window.entry, [*kv, f"kv.budget={budget}"], composer)
