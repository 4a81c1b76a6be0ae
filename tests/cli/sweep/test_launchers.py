"""Sweeps under Hydra's launchers and sweepers."""

import os
from pathlib import Path

import pytest
from hydra._internal.core_plugins import basic_sweeper
from hydra.core.plugins import Plugins

from inference.engine import weights
from inference.sweep import load_results, runner
from tests.cli.sweep.common import GRID, METHOD, PLAIN, sweep

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::inference.errors.MagiflowWarning")]


def test_a_job_that_kills_its_launcher_does_not_take_the_others(later, monkeypatch):
    def launch(task, overrides, real=runner.launch):
        if any(job.cases[0].seed == 0 for job in task.jobs):
            raise OSError("killed")
        real(task, overrides)

    monkeypatch.setattr(runner, "launch", launch)
    assert sweep(later, "reuse=teacache", "seed=0,5", "--no-baselines") == 2
    rows = load_results(later).query("reuse == 'teacache'")
    assert list(rows["status"]) == ["failed", "ok"]
    assert rows["error"].iloc[0] == "The job did not finish. OSError: killed"


@pytest.mark.parametrize(
    ("plugin", "launcher"),
    [("joblib", ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"]), ("submitit", ["hydra/launcher=submitit_local"])],
)
def test_launchers_run_the_job_elsewhere_with_the_same_result(first, later, monkeypatch, plugin, launcher):
    pytest.importorskip(f"hydra_plugins.hydra_{plugin}_launcher", reason=f"needs the extra {plugin}")
    monkeypatch.setenv("PYTHONPATH", str(Path(runner.__file__).parents[2]), prepend=os.pathsep)
    monkeypatch.setattr(weights, "load_dit", None)
    old = first.results.set_index(["setting", "prompt", "seed"]).loc[METHOD, PLAIN, 0]
    (later / old["video"]).with_suffix(".json").unlink()
    assert sweep(later, *GRID, *launcher) == 0
    new = load_results(later).set_index(["setting", "prompt", "seed"]).loc[METHOD, PLAIN, 0]
    assert new["psnr"] == pytest.approx(old["psnr"], abs=0.05)
    assert sorted(os.listdir()) == ["prompts.txt", "runs"]


def test_a_searching_sweeper_is_given_the_means(first, later, monkeypatch):
    told = []

    class Search(basic_sweeper.BasicSweeper):
        def sweep(self, arguments):
            told.extend(job.return_value for job in self.launcher.launch([[*arguments, *GRID[1:]]], 0))

    Search.__module__, Search.__qualname__ = basic_sweeper.__name__, "Search"  # Hydra takes plugins by package
    name = f"{basic_sweeper.__name__}.Search"
    monkeypatch.setitem(Plugins.instance().class_name_to_class, name, Search)
    monkeypatch.setattr(basic_sweeper, "Search", Search, raising=False)
    objectives = ("--objective", "psnr", "--objective", "chunk_runs")
    assert sweep(later, "reuse=flowcache", f"hydra.sweeper._target_={name}", "seed=0,5", *objectives) == 0
    rows = first.results[(first.results["setting"] == METHOD) & (first.results["prompt"] == PLAIN)]
    assert told == [pytest.approx([rows["psnr"].mean(), rows["chunk_runs"].mean()])]
