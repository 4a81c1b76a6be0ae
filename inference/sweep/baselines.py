"""The plain ways to save as much: fewer steps for reuse, and a window or the model's own reach for KV."""

import json
from dataclasses import replace

from inference.kv.compressor import Full, Native
from inference.planning.job import Job
from inference.planning.work import count_work, fewest_steps
from inference.reuse.policy import NoReuse
from inference.sweep.grid import LOSSY, Composer
from inference.sweep.setting import Entry, Setting, without

STORAGE_KEYS = ("budget", "bits", "offload")
"""The keys of `kv` that pass from a method to its window."""


def _fewer_steps(entry: Entry, runs_saved: float, composer: Composer) -> Entry | None:
    """The fewest plain steps that save no more runs than the entry did. None if that is all of them."""
    history = ["kv=full"] if entry.setting.sees_all else []
    plain = composer([*without(entry.reference.overrides, *LOSSY), *history])
    job = Job(plain.settings, NoReuse(), Full() if plain.sees_all else Native(), plain.settings.chunks_from(0))
    steps = fewest_steps(job, count_work(job).chunk_runs - runs_saved)
    if steps is None:
        return None
    overrides = [*without(plain.overrides, "num_inference_steps"), f"num_inference_steps={steps}"]
    return replace(entry, setting=composer(overrides))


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
