"""The plain ways to save as much: fewer steps for reuse, and a window or the model's own reach for KV."""

import json
import math
from dataclasses import replace

from inference.model.shape import TIME_FACTOR
from inference.sampling.guidance import Keeping, plan_step
from inference.sampling.schedule import Schedule
from inference.sweep.grid import LOSSY, Composer
from inference.sweep.setting import Entry, Setting, without

STORAGE_KEYS = ("budget", "bits", "offload")
"""The keys of `kv` that pass from a method to its window."""


def _plain_runs(setting: Setting, steps: int) -> int:
    settings, sampler = setting.settings, setting.settings.model.sampler
    chunks = math.ceil(settings.num_frames / (TIME_FACTOR * sampler.chunk_width))
    schedule = Schedule(sampler, steps, chunks, 0, setting.sees_all, settings.alone_run)
    planned = (plan_step(schedule, step, schedule.in_flight(step), Keeping()) for step in range(schedule.total_steps))
    return sum(map(len, planned))


def _fewer_steps(entry: Entry, runs_saved: float, composer: Composer) -> Entry | None:
    """The fewest plain steps that save no more runs than the entry did. None if that is all of them."""
    history = ["kv=full"] if entry.setting.sees_all else []
    plain = composer([*without(entry.reference.overrides, *LOSSY), *history])
    all_steps, unit = plain.settings.num_inference_steps, plain.settings.model.sampler.step_unit
    runs = _plain_runs(plain, all_steps) - runs_saved
    for steps in range(unit, all_steps, unit):
        if _plain_runs(plain, steps) >= runs - 1e-6:
            overrides = [*without(plain.overrides, "num_inference_steps"), f"num_inference_steps={steps}"]
            return replace(entry, setting=composer(overrides))
    return None


def _with_kv(entry: Entry, choice: str, composer: Composer) -> Setting:
    """The entry's setting with another `kv`. A preset that chooses its own goes too."""
    rest = without(entry.setting.overrides, "kv")
    return composer([*(without(rest, *LOSSY) if composer(rest).sees_all else rest), f"kv={choice}"])


def _window(entry: Entry, composer: Composer) -> Entry:
    """A window without sinks, of the entry's budget and bits."""
    plain, own = _with_kv(entry, "window", composer), entry.setting.settings.kv
    sizes = [
        f"kv.{key}={own[key] if isinstance(own[key], str) else json.dumps(own[key])}"
        for key, default in plain.settings.kv.items()
        if key in STORAGE_KEYS and key in own and (key == "budget" or own[key] != default)
    ]
    return replace(entry, setting=composer([*plain.overrides, *sizes]))


def baselines_of(entry: Entry, runs_saved: float | None, composer: Composer) -> list[tuple[str, Entry]]:
    """Each with its role, the closest match first. `runs_saved` is measured against the reference."""
    found = []
    if entry.setting.reuses and runs_saved is not None and (fewer := _fewer_steps(entry, runs_saved, composer)):
        found.append(("fewer steps", fewer))
    if entry.setting.evicts:
        window = _window(entry, composer)
        differs_in_kv_only = window.setting.differences(entry.setting) <= {"kv"}
        found.insert(0 if differs_in_kv_only else len(found), ("window", window))
        found.append(("native", replace(entry, setting=_with_kv(entry, "native", composer))))
    return found
