"""A sweep from start to end: references, then settings, then the baselines that their costs call for."""

import statistics
import sys
import uuid
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from inference.errors import require
from inference.sweep.checks import check_entries, fingerprints
from inference.sweep.folder import Folder, Json
from inference.sweep.grid import MAX_VIDEOS, NO_REFERENCE, Arguments, Composer, Point, entries_of, expand, settings_of
from inference.sweep.launch import Job, Task, hydra_config, launch, process_worker, search
from inference.sweep.metrics import COMPARING, COSTS, QUALITY, column_of, load_metrics, with_standalone
from inference.sweep.results import EQUAL_COST, matched_cost
from inference.sweep.setting import Case, Entry, digest, key_of
from inference.sweep.slurm import leaving_none_running

BASIC_SWEEPER = "hydra._internal.core_plugins.basic_sweeper.BasicSweeper"
LOCAL_LAUNCHERS = (".BasicLauncher", ".JoblibLauncher", ".LocalLauncher")
BASELINE_ROUNDS = 3
LOADED = ("model", "quant", "attention", "denoiser", "compile", "offload", "device", "vae", "lora", "lora_strength")
"""Settings that differ in one of these keys do not share weights."""


def require_size(videos: int) -> None:
    require(
        videos <= MAX_VIDEOS,
        f"{videos:,} videos are over a sweep's limit of {MAX_VIDEOS:,}. Use fewer settings, prompts or seeds.",
    )


def _mean(values: Iterable[float]) -> float:
    return statistics.fmean(list(values) or [float("nan")])


def _role(entry: Entry) -> dict[str, str]:
    """A step count that the user sweeps is a baseline like those that are added."""
    setting, reference = entry.setting, entry.reference
    if entry.is_reference:
        return {"role": "reference"}
    fewer = setting.settings.num_inference_steps < reference.settings.num_inference_steps
    return {"role": "fewer steps"} if fewer and setting.differences(reference) == {"num_inference_steps"} else {}


@dataclass(eq=False)
class Sweep:
    folder: Folder
    arguments: Arguments
    cases: Sequence[Case]
    metrics: tuple[str, ...] = ()
    baselines: bool = True
    objectives: Sequence[str] = ()

    def __post_init__(self) -> None:
        self.entries: dict[str, Entry] = {}
        """All that this run has asked for so far."""
        self._compares = self.arguments.reference != NO_REFERENCE
        if not self._compares:
            self.metrics = with_standalone(self.metrics)
        self._name, self._columns = uuid.uuid4().hex, [column_of(name) for name in self.metrics]
        self._prompts = tuple(dict.fromkeys(text for case in self.cases for text in case.texts))
        self._progress = "progress=false" not in self.arguments.task

    def run(self) -> None:
        self.folder.check()
        self._composer = Composer(self.folder.entries())
        hydra = hydra_config(self.folder, self.arguments.hydra)
        sweeper, self._runs_here = hydra.sweeper, hydra.launcher._target_.endswith(LOCAL_LAUNCHERS)
        self._slurm = hydra.launcher.submitit_folder if hydra.launcher._target_.endswith(".SlurmLauncher") else None
        params = {str(key): value for key, value in (sweeper.get("params") or {}).items()}
        self._swept = [*self.arguments.swept, *map(key_of, params)]
        columns = [*QUALITY, *COSTS, *load_metrics(self.metrics).columns]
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

    def failures(self) -> list[Json]:
        results = (self.folder.result(entry, case.id) for entry in self.entries for case in self.cases)
        return [result for result in results if result and result["error"]]

    def _objective(self, _: DictConfig) -> float | list[float]:
        search_path = [item for item in self.arguments.task if item in self.arguments.hydra]
        (entry,) = self._evaluate([(*HydraConfig.get().overrides.task, *search_path)])
        means = [self._mean(entry, name) for name in self.objectives or ["psnr"]]
        return means[0] if len(means) == 1 else means

    def _values(self, entry: Entry, column: str) -> dict[str, float]:
        results = filter(None, (self.folder.result(entry.id, case.id) for case in self.cases))
        return {item["case"]: item["values"][column] for item in results if item["values"].get(column) is not None}

    def _mean(self, entry: Entry, column: str) -> float:
        return _mean(self._values(entry, column).values())

    def _evaluate(self, points: Sequence[Point]) -> list[Entry]:
        settings = settings_of(points, self._composer)
        entries = entries_of(settings, self._swept, self.arguments.reference, self._composer)
        check_entries(entries, self.cases, self._runs_here)
        self.folder.claim(fingerprints(entries))
        if self._progress and not self.entries:
            self._announce(entries)
        self._complete("references" if self._compares else "defaults", [entry.reference_entry for entry in entries])
        self._complete("settings", entries)
        if self.baselines:
            self._add_baselines([entry for entry in entries if not entry.is_reference])
        return entries

    def _announce(self, entries: Sequence[Entry]) -> None:
        from inference.sweep.work import forecast

        wanted = {each.id: each for entry in entries for each in (entry.reference_entry, entry)}.values()
        lacking = [(entry, sum(self._lacks(entry, case) for case in self.cases)) for entry in wanted]
        if any(count for _, count in lacking):
            print(forecast(lacking, self.baselines, self.folder.root), file=sys.stderr)

    def _mean_costs(self, entry: Entry, other: Entry, column: str) -> tuple[float, float]:
        """Over the cases that both have. NaN if there are none."""
        own, theirs = self._values(entry, column), self._values(other, column)
        cases = [case for case in own if case in theirs]
        return _mean(own[case] for case in cases), _mean(theirs[case] for case in cases)

    def _add_baselines(self, entries: Sequence[Entry]) -> None:
        """Baselines are chosen by prediction. One that then measures cheaper than its setting gives way to a dearer."""
        from inference.sweep.baselines import SKIPPING, baselines_of, dearer

        # With reuse=flowcache kv=native,novelty the first is a baseline of the second, and still a method to judge.
        wanted, methods = [], {entry.id for entry in entries if SKIPPING & entry.setting.differences(entry.reference)}
        for entry in entries:
            flops = self._mean_costs(entry, entry.reference_entry, "flops")
            stored = max(self._values(entry, "kv_bytes_peak").values(), default=0)
            wanted.append((entry, baselines_of(entry, flops, stored, self._composer)))
        for _ in range(BASELINE_ROUNDS):
            for entry, found in wanted:
                for role, baseline in found:
                    if not baseline.is_reference and baseline.id not in methods:
                        self.folder.register(baseline, role=role)
                if others := [baseline.id for _, baseline in found if baseline.id != entry.id]:
                    self.folder.register(entry, baseline=others[0])
            self._complete("baselines", [baseline for _, found in wanted for _, baseline in found])
            closest, wanted = [(entry, *found[0]) for entry, found in wanted if found], []
            for entry, role, baseline in closest:
                own, plain = self._mean_costs(entry, baseline, matched_cost(role, entry.setting.chooses_reads))
                if own > EQUAL_COST * plain > 0 and (larger := dearer(role, baseline, own / plain, self._composer)):
                    wanted.append((entry, [(role, larger)]))

    def _lacks(self, entry: Entry, case: Case) -> bool:
        return self.folder.lacks(entry, case, self._columns)

    def _jobs(self, entries: Iterable[Entry]) -> list[Job]:
        """Return the entries' jobs. Those that share weights are together, in the order of their first."""
        by_weights: dict[str, list[Job]] = {}
        for entry in entries:
            by_seed: dict[int, list[Case]] = {}
            for case in self.cases:
                if self._lacks(entry, case):
                    by_seed.setdefault(case.seed, []).append(case)
            weights = digest([entry.setting.config.get(key) for key in LOADED])
            by_weights.setdefault(weights, []).extend(Job(entry, tuple(cases)) for cases in by_seed.values())
        return [job for jobs in by_weights.values() for job in jobs]

    def _complete(self, name: str, entries: Sequence[Entry]) -> None:
        """Run what the folder lacks of these. An entry that this sweep has seen is not tried again."""
        fresh = {entry.id: entry for entry in entries if entry.id not in self.entries}
        self.entries |= fresh
        for entry in fresh.values():
            self.folder.register(entry, **_role(entry))
        jobs = self._jobs(fresh.values())
        if fresh and self._progress:
            lacking, total = sum(len(job.cases) for job in jobs), len(fresh) * len(self.cases)
            print(f"{name}: {lacking} videos to make, {total - lacking} kept from before", file=sys.stderr)
        if jobs and self._runs_here:  # before any processes start, each of which would load a text encoder of its own
            for job in jobs:
                process_worker(self.folder, self.metrics, self._name).encode(job.entry.setting, self._prompts)
        if jobs:
            self._launch(jobs)

    def _launch(self, jobs: Sequence[Job]) -> None:
        task = Task(self.folder, self.metrics, self._name, jobs, self._progress, self._prompts)
        try:
            with leaving_none_running(self._slurm) if self._slurm else nullcontext():
                launch(task, self.arguments.hydra)
        except Exception as error:  # a process was killed, or the launcher itself failed
            reason = f"The job did not finish. {type(error).__name__}: {' '.join(str(error).split())[:1000]}"
            for job in jobs:
                left = Job(job.entry, tuple(case for case in job.cases if self._lacks(job.entry, case)))
                if len(jobs) == 1 or self._slurm:  # a job that Slurm ended was cancelled, or is over a limit
                    self._record_lost(left, reason)
                elif left.cases:  # launchers give up on all jobs when one dies, so each is tried alone
                    self._launch([left])

    def _record_lost(self, job: Job, reason: str) -> None:
        for case in job.cases:
            result = self.folder.result(job.entry.id, case.id) or case.empty_result()
            self.folder.store(job.entry.id, case.id, result | {"error": reason})
