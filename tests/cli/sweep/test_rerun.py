"""A sweep into a folder that has results: what is kept, and what is made again."""

import shutil
import sys
import types
from pathlib import Path

import pytest

from inference.cli.main import main
from inference.sweep import load_results, runner
from tests.cli.sweep.common import GRID, METHOD, PLAIN, page, stamps, sweep

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::inference.errors.MagiflowWarning")]
RELEASED = Path(__file__).parents[2] / "data" / "released" / "sweep"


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


@pytest.mark.parametrize("damage", ["cut", "zeroed"])
def test_damaged_and_missing_files_are_made_again(first, later, damage):
    rows = first.results.set_index(["setting", "prompt", "seed"])
    frames, video = (
        (later / rows["video"]["exact", PLAIN, 0]).with_suffix(".npz"),
        later / rows["video"][METHOD, PLAIN, 0],
    )
    whole, before = frames.read_bytes(), stamps(later)
    frames.write_bytes(whole[:5000] if damage == "cut" else whole[:5000] + bytes(2000) + whole[7000:])
    video.write_bytes(video.read_bytes()[:900]) if damage == "cut" else video.unlink()
    assert sweep(later, *GRID) == 0
    assert {path for path, stamp in stamps(later).items() if stamp != before[path]} == {
        video,
        frames.with_suffix(".mp4"),
    }
    assert list(load_results(later)["psnr"]) == list(first.results["psnr"])


def test_the_first_releases_folder_opens_and_is_added_to(first, tmp_path, no_plots, capsys):
    folder = shutil.copytree(RELEASED, tmp_path / "runs")
    assert main(["report", str(folder)]) == 0
    assert f"{METHOD}: PSNR is 17.3 dB" in capsys.readouterr().out
    before, old = stamps(folder), load_results(folder)
    assert sweep(folder, *GRID, "seed=0,5") == 0
    assert sweep(folder, "kv=importance", "kv.budget=0.5", "--no-baselines") == 0
    assert before.items() <= stamps(folder).items()
    results = load_results(folder)
    assert list(results["setting"].unique()) == list(old["setting"].unique())
    assert results[results["seed"] == 0].reset_index(drop=True)[old.columns].equals(old)
    fresh = first.results[(first.results["prompt"] == PLAIN) & (first.results["setting"] == METHOD)]
    assert list(results["psnr"][results["setting"] == METHOD]) == pytest.approx(list(fresh["psnr"]), abs=0.05)


def test_a_long_prompt_is_refused_at_once_but_a_released_folder_goes_on_cutting_it(tmp_path, no_plots, capsys):
    long = " ".join([PLAIN] * 170)
    assert sweep(tmp_path / "new", prompts=[long]) == 2
    assert "truncate_prompt=true" in capsys.readouterr().err
    assert not (tmp_path / "new").exists()
    folder = shutil.copytree(RELEASED, tmp_path / "runs")
    assert sweep(folder, prompts=[long]) == 0
    exact = load_results(folder).query("setting == 'exact'")
    assert dict(zip(exact["prompt"], exact["seed"], strict=True)) == {PLAIN: 0, long: 1}


def test_a_rerun_launches_nothing(later, monkeypatch):
    launches = []
    monkeypatch.setattr(runner, "launch", lambda *args: launches.append(args))
    assert sweep(later, *GRID, "seed=5", "progress=false") == 0
    assert launches == []
