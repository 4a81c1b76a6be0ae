import csv
import functools
import json
import logging
import os
import shutil
import sys
import types
from pathlib import Path

import numpy as np
import pytest
from bs4 import BeautifulSoup
from hydra._internal.core_plugins import basic_sweeper
from hydra.core.plugins import Plugins

from inference.cli.main import main
from inference.engine import loading
from inference.evaluation.metrics import psnr, ssim
from inference.nano.checker import following
from inference.nano.recall import RECALL_OVERRIDES, RecallClip
from inference.sweep import grid, load_results, report, runner, summarise

pytestmark = pytest.mark.filterwarnings("ignore::inference.errors.MagiflowWarning")

PLAIN = "a red circle moves right"
AWKWARD = '=a "blue", square # ${x} </script><script>alert(1)</script> {{ 7*7 }} é'
SMALL = ("num_frames=16", "num_inference_steps=8", "device=cpu")
GRID = ("reuse=none,flowcache", "reuse.threshold=9", "reuse.warmup_steps=1")
METHOD = "reuse=flowcache reuse.threshold=9 reuse.warmup_steps=1"


def sweep(folder, *arguments, prompts=(PLAIN,)):
    file = folder.parent / "prompts.txt"
    file.write_bytes(("\ufeff" + "\r\n\r\n".join(prompts) + "\r\n").encode())
    return main(["sweep", "--prompts", str(file), "-o", str(folder), *SMALL, *arguments])


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in folder.glob("videos/*/*.mp4")}


def page(folder):
    return BeautifulSoup((folder / "report.html").read_text("utf-8"), "html.parser")


@pytest.fixture(scope="module", autouse=True)
def _compose_once():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(grid, "compose", functools.cache(grid.compose))
        yield


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    home, loads, load = tmp_path_factory.mktemp("sweep"), [], loading.torch_denoiser
    handlers = list(logging.getLogger().handlers)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        patch.setattr(loading, "torch_denoiser", lambda *args, **kwargs: loads.append(args) or load(*args, **kwargs))
        folder = home / "my runs: é, ${x}"
        assert sweep(folder, *GRID, "seed=0,5", prompts=[PLAIN, AWKWARD, PLAIN]) == 0
        assert Path.cwd() == home
    assert logging.getLogger().handlers == handlers
    return types.SimpleNamespace(folder=folder, loads=len(loads), results=load_results(folder))


@pytest.fixture
def later(first, tmp_path, monkeypatch):
    """A copy of the first sweep's folder. Plots are slow, and are left out."""
    monkeypatch.setattr(report, "plot", lambda *args, **kwargs: b"")
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(first.folder, tmp_path / "runs")


def test_results_are_those_of_the_pipeline(first, nano):
    exact = nano.variant(*SMALL)
    reference = exact(PLAIN, seed=5).frames
    with pytest.warns(UserWarning, match="starved"):
        output = exact.variant(*METHOD.split())(PLAIN, seed=5)
    row = first.results.set_index(["setting", "prompt", "seed"]).loc[METHOD, PLAIN, 5]
    assert row["psnr"] == pytest.approx(psnr(output.frames, reference))
    assert row["ssim"] == pytest.approx(ssim(output.frames, reference))
    assert row["following"] == following(output.frames, PLAIN)
    for name in ("chunk_runs", "flops", "kv_bytes_peak", "kv_bytes_in_flight_peak"):
        assert row[name] == output.stats[name]
    assert row["starved_chunks"] == len(output.stats["starved_chunks"])
    assert (row["reuse"], row["reuse.threshold"], row["num_inference_steps"]) == ("flowcache", 9, 8)


def test_the_reference_and_the_baseline_stand_beside_the_method(first):
    summary = summarise(first.results)
    assert list(summary["setting"]) == ["exact", METHOD, "num_inference_steps=4"]
    assert list(summary["role"]) == ["reference", "method", "fewer steps"]
    assert list(summary["pairs"]) == [4, 4, 4]
    assert summary["gain"][1] == pytest.approx(summary["psnr"][1] - summary["psnr"][2])


def test_weights_load_once_and_nothing_strays(first):
    assert first.loads == 1
    assert sorted(os.listdir(first.folder.parent)) == [first.folder.name, "prompts.txt"]
    assert (first.folder / "quality_cost.png").read_bytes().startswith(b"\x89PNG")


def test_prompts_stay_text(first):
    assert set(first.results["prompt"]) == {PLAIN, AWKWARD}
    with (first.folder / "results.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["prompt"] for row in rows] == [{AWKWARD: f"'{AWKWARD}"}.get(p, p) for p in first.results["prompt"]]
    assert [float(row["psnr"]) for row in rows] == pytest.approx(list(first.results["psnr"]))
    data, _ = page(first.folder)("script")
    assert {case["prompt"] for case in json.loads(data.string)["cases"]} == {PLAIN, AWKWARD}


def test_the_report_is_offline_and_shows_starvation(first):
    soup = page(first.folder)
    assert all(tag["src"].startswith("data:") for tag in soup(src=True))
    assert not soup("link")
    assert "4 starved" in soup.text
    assert f"{summarise(first.results)['psnr'][1]:.1f}" in [tag.text for tag in soup("b")]
    cases = json.loads(soup.script.string)["cases"]
    assert {first.folder / video["video"] for case in cases for video in case["videos"]} == set(stamps(first.folder))


def test_a_failure_is_listed_and_only_it_is_done_again(later, monkeypatch, capsys):
    def brightness(frames, reference, prompt):
        if broken and (frames != reference).any():
            raise RuntimeError("<b>no light</b>")
        return len(prompt) + frames.mean() - reference.mean()

    monkeypatch.setitem(sys.modules, "mine", types.SimpleNamespace(brightness=brightness))
    before, broken = stamps(later), True
    arguments = ("reuse=teacache", "--metric", "mine.brightness", "--no-baselines")
    assert sweep(later, *arguments) == 2
    assert "1 of 2 videos failed" in capsys.readouterr().err
    assert "RuntimeError: <b>no light</b>" in page(later).find(id="failures").text
    assert (later / "results.csv").read_text("utf-8").count(",failed,") == 1

    broken = False
    assert sweep(later, *arguments) == 0
    results = load_results(later)
    assert set(results["status"]) == {"ok"}
    measured = results.dropna(subset="brightness")
    assert list(measured["setting"]) == ["exact", "reuse=teacache"]
    assert measured["brightness"].iloc[0] == pytest.approx(len(PLAIN))
    after = stamps(later)
    assert len(after) == len(before) + 1
    assert before.items() <= after.items()


def test_a_rerun_launches_nothing(later, monkeypatch):
    launches = []
    monkeypatch.setattr(runner, "launch", lambda *args: launches.append(args))
    assert sweep(later, *GRID, "seed=5", "progress=false") == 0
    assert launches == []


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
    monkeypatch.setattr(loading, "torch_denoiser", None)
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


def test_recall_against_full_history(tmp_path, nano):
    overrides = ["kv=importance", "kv.budget=1", "num_inference_steps=4", "device=cpu"]
    assert main(["sweep", "--recall", "2", "-o", str(tmp_path), *overrides]) == 0
    results = load_results(tmp_path)
    summary = summarise(results, "recall").set_index("role")
    assert list(summary.index) == ["reference", "method", "window", "native"]
    assert set(summary["reference"]) == {"kv=full"}
    assert summary["baseline"]["method"] == summary["setting"]["window"]

    clip = RecallClip(1)
    full, own = (nano.variant(*RECALL_OVERRIDES, *kv, *overrides[2:]) for kv in (["kv=full"], overrides[:2]))
    full, own = full(**clip.arguments).frames, own(**clip.arguments).frames
    rows = results[results["clip"] == 1].set_index("role")
    assert list(rows["recall"][:2]) == [clip.recalled(full), clip.recalled(own)]
    assert rows["psnr"]["method"] == pytest.approx(psnr(own, full))
    assert list(rows["kept_tokens"].notna()) == [False, True, True, False]
    assert np.load((tmp_path / rows["video"]["reference"]).with_suffix(".npz"))["frames"].tolist() == full.tolist()
    assert "Which tokens were kept" in page(tmp_path).text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["height=64,70"], "height=70 is not a multiple of 16"),
        (["kv=full", "kv.budget=1"], "kv.budget=1 needs a method that evicts"),
        (["hydra/launcher=nowhere"], "There is no config 'hydra/launcher/nowhere'"),
        (["--metric", "math.nothing"], "Cannot import --metric math.nothing"),
        (["--metric", "math.sqrt"], "must be a function of (frames, reference, prompt)"),
        (["--metric", "inference.evaluation.metrics.psnr"], "a second column called psnr"),
        (["fps=range(1,1000)", "seed=range(200)"], "199,800 videos are over a sweep's limit of 100,000"),
    ],
)
def test_bad_input_is_refused_before_anything_is_made(tmp_path, capsys, arguments, message):
    assert sweep(tmp_path / "runs", *arguments) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "runs").exists()
