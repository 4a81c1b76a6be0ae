"""A sweep from start to end: references, then settings, then the baselines that their costs call for."""

import functools
import itertools
import sys
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from inference.config.overrides import key_of
from inference.errors import require
from inference.evaluation.named import NAMES
from inference.sweep.checks import check_entries, fingerprints
from inference.sweep.folder import OUTDATED, Folder, Json
from inference.sweep.grid import MAX_VIDEOS, NO_REFERENCE, Arguments, Composer, Point, entries_of, expand, settings_of
from inference.sweep.launch import Job, Task, hydra_config, launch, process_worker, search
from inference.sweep.measurements import Measurements
from inference.sweep.metrics import COMPARING, COSTS, QUALITY, column_of, load_metrics, with_standalone
from inference.sweep.outdated import Edits
from inference.sweep.setting import Case, Entry, digest
from inference.sweep.slurm import leaving_none_running

BASIC_SWEEPER = "hydra._internal.core_plugins.basic_sweeper.BasicSweeper"
LOCAL_LAUNCHERS = (".BasicLauncher", ".JoblibLauncher", ".LocalLauncher")
MOST_IN_TURN = 10
"""The most settings that share one timing of their reference, so that none is timed long after it."""
LOADED = ("model", "quant", "attention", "denoiser", "compile", "offload", "device", "vae", "lora", "lora_strength")
"""Settings that differ in one of these keys do not share weights."""


def require_size(videos: int) -> None:
    require(
        videos <= MAX_VIDEOS,
        f"{videos:,} videos are over a sweep's limit of {MAX_VIDEOS:,}. Use fewer settings, prompts or seeds.",
    )


def _role(entry: Entry) -> dict[str, str]:
    """A step count that the user sweeps is a baseline like those that are added."""
    setting, reference = entry.setting, entry.reference
    if entry.is_reference:
        return {"role": "reference"}
    fewer = setting.settings.num_inference_steps < reference.settings.num_inference_steps
    return {"role": "fewer steps"} if fewer and setting.differences(reference) == {"num_inference_steps"} else {}


@dataclass(eq=False)
class Sweep:
    """One run of `magiflow sweep`."""

    folder: Folder
    arguments: Arguments
    takes: Sequence[Sequence[Case]]
    """All the prompts and recall clips, once for each of their seeds."""
    metrics: tuple[str, ...] = ()
    baselines: bool = True
    objectives: Sequence[str] = ()
    timed: int = 0
    """The number of each setting's videos that are timed in turn with the reference."""

    def __post_init__(self) -> None:
        self.entries: dict[str, Entry] = {}
        """All that this run has asked for so far."""
        self.cases = [case for take in self.takes for case in take]
        self._measured, self._edits = Measurements(self.folder, self.cases), Edits(self.folder)
        self._has_own_metrics = any(name not in NAMES for name in self.metrics)
        self._compares = self.arguments.reference != NO_REFERENCE
        if not self._compares:
            self.metrics = with_standalone(self.metrics)
        self._name, self._columns = uuid.uuid4().hex, [column_of(name) for name in self.metrics]
        self._prompts = tuple(dict.fromkeys(text for case in self.cases for text in case.texts))
        self._progress = "progress=false" not in self.arguments.task

    def run(self) -> None:
        self._composer = Composer(self.folder.entries())
        hydra = hydra_config(self.folder, self.arguments.hydra)
        sweeper, self._runs_here = hydra.sweeper, hydra.launcher._target_.endswith(LOCAL_LAUNCHERS)
        self._slurm = hydra.launcher.submitit_folder if hydra.launcher._target_.endswith(".SlurmLauncher") else None
        params = {str(key): value for key, value in (sweeper.get("params") or {}).items()}
        self._swept = [*self.arguments.swept, *map(key_of, params)]
        columns = [*QUALITY, *COSTS, *load_metrics(self.metrics)]
        if not self._compares:
            columns = [name for name in columns if name not in COMPARING]
            require(
                self.objectives or sweeper._target_ == BASIC_SWEEPER,
                f"reference=none measures no PSNR to search by. Give --objective one of {', '.join(columns)}.",
            )
        for name in self.objectives:
            require(name in columns, f"--objective {name} is not a column. Choose from {', '.join(columns)}.")
        try:
            if sweeper._target_ == BASIC_SWEEPER:
                points = expand([*(f"{key}={value}" for key, value in params.items()), *self.arguments.task])
                require_size(len(points) * len(self.cases))
                self._evaluate(points)
            else:
                search(self.folder, list(dict.fromkeys([*self.arguments.hydra, *self.arguments.task])), self._objective)
        finally:
            process_worker.cache_clear()
        for fitted, count in Counter(result["fitted"] for result in self._results() if result.get("fitted")).items():
            self._say(f"To fit in memory, {count} of the videos took {fitted}, and their times include that.")

    def _results(self) -> list[Json]:
        results = (self.folder.result(entry, case.id) for entry in self.entries for case in self.cases)
        return [result for result in results if result]

    def failures(self) -> list[Json]:
        return [result for result in self._results() if result["error"]]

    def _objective(self, _: DictConfig) -> float | list[float]:
        search_path = [item for item in self.arguments.task if item in self.arguments.hydra]
        (entry,) = self._evaluate([(*HydraConfig.get().overrides.task, *search_path)])
        means = [self._measured.mean(entry, name) for name in self.objectives or ["psnr"]]
        return means[0] if len(means) == 1 else means

    def _evaluate(self, points: Sequence[Point]) -> list[Entry]:
        settings = settings_of(points, self._composer)
        entries = entries_of(settings, self._swept, self.arguments.reference, self._composer)
        check_entries(entries, self.cases, self._runs_here)
        self.folder.claim(fingerprints(entries))
        # These load torch, for which a bad setting should not wait.
        from inference.sweep.matching import Matching
        from inference.sweep.work import frames_fit

        self._keeps_frames = self._has_own_metrics and frames_fit(entries, len(self.cases), self.folder.root)
        if not self.entries:
            self._set_aside_outdated()
            self._announce(entries)
        self._complete("references" if self._compares else "defaults", [entry.reference_entry for entry in entries])
        self._complete("settings", entries)
        if self.baselines:
            matching = Matching(self._measured, self._composer, functools.partial(self._complete, "baselines"))
            matching.add_baselines([entry for entry in entries if not entry.is_reference])
        return entries

    def _say(self, text: str) -> None:
        if self._progress:
            print(text, file=sys.stderr)

    def _set_aside_outdated(self) -> None:
        if count := self._edits.set_aside_videos():
            self._say(f"A plug-in has been edited, so {count} videos go to {self.folder.root / OUTDATED}.")
        for column in self._edits.forget_scores(self.metrics):
            self._say(f"The metric {column} has been edited, so it is scored again.")

    def _announce(self, entries: Sequence[Entry]) -> None:
        from inference.sweep.work import forecast

        wanted = {each.id: each for entry in entries for each in (entry.reference_entry, entry)}.values()
        lacking = [(entry, case) for entry in wanted for case in self.cases if self._lacks(entry, case)]
        if self._progress and lacking:
            self._say(forecast(lacking, self.baselines, self._keeps_frames, self.folder.root))

    def _lacks(self, entry: Entry, case: Case) -> bool:
        return self.folder.lacks(entry, case, self._columns)

    def _is_timed(self, entry: Entry, case: Case) -> bool:
        """Return whether the video is still to be timed, and is one of those that are timed beside the reference."""
        if entry.is_reference or case not in self.cases[: self.timed]:
            return False
        return "seconds" not in (self.folder.result(entry.id, case.id) or case.empty_result())["values"]

    def _jobs(self, entries: Iterable[Entry]) -> list[Job]:
        """Return the entries' jobs. Those that share weights are together, in the order of their first."""
        by_weights: dict[str, list[Entry]] = defaultdict(list)
        for entry in entries:
            by_weights[digest([entry.setting.config.get(key) for key in LOADED])].append(entry)
        jobs = []
        for alike in by_weights.values():
            in_turn: dict[tuple[str, Case], list[Entry]] = defaultdict(list)
            for entry, take in itertools.product(alike, self.takes):
                lacking = [case for case in take if self._lacks(entry, case)]
                timed = [case for case in lacking if self._is_timed(entry, case)]
                for case in timed:
                    in_turn[entry.reference.id, case].append(entry)
                if others := tuple(case for case in lacking if case not in timed):
                    jobs.append(Job((entry,), others))
            for (_, case), together in in_turn.items():
                starts = range(0, len(together), MOST_IN_TURN)
                jobs += [Job(tuple(together[start : start + MOST_IN_TURN]), (case,), timed=True) for start in starts]
        return jobs

    def _complete(self, name: str, entries: Sequence[Entry]) -> None:
        """Run what the folder lacks of these. An entry that this sweep has seen is not tried again."""
        fresh = {entry.id: entry for entry in entries if entry.id not in self.entries}
        if not fresh:
            return
        self.entries |= fresh
        for entry in fresh.values():
            self.folder.register(entry, **_role(entry))
        self._edits.set_aside_videos()  # which notes the code of the new entries
        jobs = self._jobs(fresh.values())
        lacking = sum(len(job.entries) * len(job.cases) for job in jobs)
        kept = len(fresh) * len(self.cases) - lacking
        self._say(f"{name}: {lacking} videos to make or score, {kept} kept from before")
        if self._runs_here:  # before any processes start, each of which would load a text encoder of its own
            for job in jobs:
                worker = process_worker(self.folder, self.metrics, self._name)
                worker.encode(job.entries[0].setting, self._prompts)
        if jobs:
            self._launch(jobs)

    def _launch(self, jobs: Sequence[Job]) -> None:
        task = Task(self.folder, self.metrics, self._name, jobs, self._progress, self._prompts, self._keeps_frames)
        try:
            with leaving_none_running(self._slurm) if self._slurm else nullcontext():
                launch(task, self.arguments.hydra)
        except Exception as error:  # a process was killed, or the launcher itself failed
            reason = f"The job did not finish. {type(error).__name__}: {' '.join(str(error).split())[:1000]}"
            parts = [(job, entry) for job in jobs for entry in job.entries]
            for job, entry in parts:
                left = tuple(case for case in job.cases if self._lacks(entry, case))
                if len(parts) == 1 or self._slurm:  # a job that Slurm ended was cancelled, or is over a limit
                    self._record_lost(entry, left, reason)
                elif left:  # launchers give up on all jobs when one dies, so each setting is tried alone
                    self._launch([Job((entry,), left, job.timed)])

    def _record_lost(self, entry: Entry, cases: Sequence[Case], reason: str) -> None:
        for case in cases:
            result = self.folder.result(entry.id, case.id) or case.empty_result()
            self.folder.store(entry.id, case.id, result | {"error": reason})
