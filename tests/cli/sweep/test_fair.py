"""Sweeps of a user's plug-ins: fair baselines, times in turn, edits and failures."""

import importlib
import json
import os
import sys
from pathlib import Path

import pytest

from inference.cli import report
from inference.cli.main import main
from inference.sweep import load_held, load_results, summarise, worker
from inference.sweep.folder import Folder

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::inference.errors.MagiflowWarning")]

NANO = ("num_frames=24", "num_inference_steps=4", "device=cpu")
PROMPTS = ("a red circle moves right", "a blue square moves up")
PLUG_INS = """
from dataclasses import dataclass

from inference.kv.eviction import Evicting
from inference.kv.policy import Kept, Policy


class Newest(Evicting):
    def score(self, tokens):
        return tokens.positions


class Oldest(Evicting):
    def score(self, tokens):
        return -tokens.positions


class Broken(Evicting):
    def score(self, tokens):
        return tokens.positions / len([])[0]


class Thrifty(Policy):
    def choose_kept(self, tokens):
        return Kept(tokens.frames == tokens.frames.max())


@dataclass(frozen=True, kw_only=True)
class OwnWindow(Policy):
    def choose_kept(self, tokens):
        return Kept((tokens.frames < 3) | (tokens.frames > tokens.frames.max() - 6))


def level(frames, reference, prompt):
    return frames.mean()


def peak(frames, reference, prompt):
    CALLS.append(prompt)
    return frames.max()


CALLS = []
"""


class Lab:
    """A folder with a file of plug-ins, in which sweeps run as if each were a new process."""

    def __init__(self, root):
        self.root, self.folder, self.made = root, Folder(root / "runs"), []
        (root / "lab.py").write_text(PLUG_INS)

    def edit(self, old, new):
        (self.root / "lab.py").write_text((self.root / "lab.py").read_text().replace(old, new))

    def sweep(self, *arguments, prompts=PROMPTS):
        """Return the exit status. `made` then has the KV method and the seed of each video that was generated."""
        (self.root / "prompts.txt").write_text("\n".join(prompts))
        sys.modules.pop("lab", None)
        importlib.invalidate_caches()
        self.made.clear()
        return main(["sweep", "--prompts", "prompts.txt", "-o", "runs", *arguments])

    def entry(self, override):
        return next(entry for entry in self.folder.entries() if override in entry["overrides"])

    def results(self, override):
        return sorted(self.folder.results(self.entry(override)["id"]), key=lambda result: result["seed"])


@pytest.fixture
def lab(tmp_path, monkeypatch):
    lab, generate = Lab(tmp_path), worker.Worker._generate

    def noting(self, setting, case, *rest):
        lab.made.append((setting.settings.kv["_target_"].rpartition(".")[2], case.seed))
        return generate(self, setting, case, *rest)

    monkeypatch.setattr(worker.Worker, "_generate", noting)
    monkeypatch.setattr(report, "publish", lambda *arguments: None)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    yield lab
    sys.modules.pop("lab", None)


def test_an_edit_redoes_what_depends_on_it_and_no_more(lab):
    command = (*NANO, "kv._target_=lab.Newest,lab.Oldest", "kv.budget=1", "--no-baselines", "--timed", "0")
    command += ("--metric", "lab.level", "--metric", "lab.peak")
    assert lab.sweep(*command) == 0
    assert [result["seed"] for result in lab.results("kv._target_=lab.Oldest")] == [0, 1]
    first = load_results("runs")

    lab.edit("class Newest(Evicting):", "class Newest(Evicting):  # a comment")
    lab.edit("frames.mean()", "2 * frames.mean()")
    assert lab.sweep(*command) == 0
    assert (lab.made, sys.modules["lab"].CALLS) == ([], [])
    second = load_results("runs")
    assert list(second["level"]) == list(2 * first["level"])
    assert second.drop(columns="level").equals(first.drop(columns="level"))

    lab.edit("return -tokens.positions", "return 2 * tokens.positions")
    assert lab.sweep(*command, prompts=PROMPTS[1:]) == 0
    assert lab.made == [("Oldest", 1)]
    (edited,) = lab.results("kv._target_=lab.Oldest")
    assert edited["values"]["psnr"] == lab.results("kv._target_=lab.Newest")[1]["values"]["psnr"]
    assert len(list(lab.root.glob("runs/outdated/*/*.mp4"))) == 2


@pytest.mark.parametrize("is_newer", [False, True])
def test_a_folder_without_fingerprints_goes_by_the_files_times(lab, is_newer):
    command = (*NANO, "kv._target_=lab.Newest", "kv.budget=1", "--no-baselines", "--timed", "0")
    assert lab.sweep(*command, prompts=PROMPTS[:1]) == 0
    entry = lab.entry("kv._target_=lab.Newest")
    del entry["code"]
    (lab.root / "runs" / "settings" / f"{entry['id']}.json").write_text(json.dumps(entry))
    if is_newer:
        os.utime(lab.root / "lab.py")
    assert lab.sweep(*command, prompts=PROMPTS[:1]) == 0
    assert lab.made == [("Newest", 0)] * is_newer


def test_a_plug_in_that_restates_the_models_window_gains_nothing(lab):
    command = ("model=micro_wan", "num_frames=81", "device=cpu", "kv._target_=lab.OwnWindow", "kv.budget=3")
    assert lab.sweep(*command, "kv.positions=slot", "--timed", "0", prompts=["the camera pans up"]) == 0
    summary = summarise(load_results("runs")).set_index("role")
    assert summary["baseline"]["method"] == "kv=window kv.budget=3 kv.positions=slot kv.sinks=1"
    assert summary["psnr"]["method"] < 60
    assert summary["gain"]["method"] == pytest.approx(0, abs=0.01)
    assert summary["psnr"]["native"] == pytest.approx(summary["psnr"]["method"], abs=0.01)


def test_a_method_that_holds_less_than_its_budget_meets_a_window_of_its_bytes(lab):
    assert lab.sweep(*NANO, "kv._target_=lab.Thrifty", "kv.budget=9", "--timed", "0", prompts=PROMPTS[:1]) == 0
    row = summarise(load_results("runs")).set_index("role").loc["method"]
    assert (row["baseline"], row["cost_ratio"]) == ("kv=window kv.budget=40960B", 1)


def test_flowcache_over_a_short_video_is_not_held_to_a_window_that_saves_nothing(lab):
    command = ("preset=flowcache", "num_frames=32", "device=cpu", "--timed", "0")
    assert lab.sweep(*command, prompts=PROMPTS[:1]) == 0
    summary = summarise(load_results("runs")).set_index("role")
    assert list(summary.index) == ["reference", "method", "fewer steps"]
    assert 0.85 < summary["cost_ratio"]["method"] <= 1.01


def test_a_setting_that_saves_nothing_has_no_baseline_and_is_timed_in_turn_with_the_reference(lab):
    command = ("num_frames=8", *NANO[1:], "kv=window,novelty", "--takes", "3", "--timed", "4")
    assert lab.sweep(*command) == 0
    entry = lab.entry("kv=novelty")
    assert (entry["baseline"], entry["no_baseline"]) == (None, "It saves nothing in these videos.")
    results = lab.results("kv=novelty")
    assert ["reference_times" in result for result in results] == [True] * 4 + [False] * 2
    assert all(result["reference_times"]["seconds"] > 0 for result in results[:4])
    end = [name for name, _ in lab.made].index("Native")  # which is shown beside any method that evicts
    turns = [lab.made[start : start + 3] for start in range(end - 12, end, 3)]
    assert [sorted(turn) for turn in turns] == [[(name, n) for name in ("Full", "Novelty", "Window")] for n in range(4)]
    assert len({tuple(name for name, _ in turn) for turn in turns}) > 1


def test_a_plug_ins_failure_has_its_traceback_and_a_job_has_a_bar(lab, capsys):
    assert lab.sweep(*NANO, "kv._target_=lab.Broken", "kv.budget=1", "--no-baselines", prompts=PROMPTS[:1]) == 2
    (result,) = lab.results("kv._target_=lab.Broken")
    line = PLUG_INS.split("\n").index("        return tokens.positions / len([])[0]") + 1
    assert result["error"] == f"TypeError: 'int' object is not subscriptable (lab.py, line {line})"
    assert f'lab.py", line {line}, in score' in result["traceback"]
    printed = capsys.readouterr().err
    assert result["traceback"] in printed
    assert "100%" in printed
    assert "2.0/2 videos" in printed


def test_prompts_and_recall_clips_share_their_settings(lab):
    command = (*NANO, "kv=novelty", "--recall", "2", "--hidden", "4", "--first-seed", "7", "--timed", "0")
    assert lab.sweep(*command, "--no-baselines") == 0
    by_clip = {result["clip"]: result for result in lab.results("kv=novelty")}
    assert by_clip.keys() == {None, 7, 8}
    assert (by_clip[None]["chunk_frames"], by_clip[7]["chunk_frames"]) == ([8, 8, 8], [8])
    assert ("following" in by_clip[None]["values"], "recall" in by_clip[None]["values"]) == (True, False)
    assert (by_clip[7]["hidden_seconds"], by_clip[7]["values"]["recall"]) == (4, 1)
    held = {result["clip"]: result["values"]["kv_bytes_peak"] for result in lab.results("kv=full")}
    prefix_frames = int(by_clip[7]["overrides"][0].removeprefix("prefix_frames="))
    assert prefix_frames > 4 * 24
    assert held[7] == prefix_frames // 8 * 81920


def test_cluttered_clips_are_cases_of_their_own_and_only_micro_wan_has_them(lab, capsys):
    assert lab.sweep(*NANO, "--recall", "1", "--cluttered") != 0
    assert "Leave out --cluttered" in capsys.readouterr().err
    command = ("model=micro_wan", "num_frames=9", "num_inference_steps=1", "reference=none", "--recall", "1")
    for option in ((), ("--cluttered",)):
        assert lab.sweep(*command, "--timed", "0", *option, prompts=["the camera pans up"]) == 0
    clips = load_results("runs").dropna(subset="clip")
    assert sorted(clips["cluttered"].notna()) == [False, True]
    assert len({Path("runs", video).read_bytes() for video in clips["video"]}) == 2


def test_python_reads_what_each_layer_and_head_held_over_time(lab):
    command = ("num_frames=40", *NANO[1:], "kv=window", "kv.budget=2", "kv.allocation=[4,2,2,1,1]", "--timed", "0")
    assert lab.sweep(*command, "--no-baselines", "reference=none", prompts=PROMPTS[:1]) == 0
    held = load_held("runs", load_results("runs").iloc[-1])
    assert (list(held.frames), held.chunk_tokens) == ([8, 16, 24, 32, 40], 32)
    assert held.tokens.shape[:3] == (5, 5, 2)
    assert held.tokens[-1, 1:, 1].tolist() == [[0, 0, 32, 32], [0, 0, 32, 32], [0, 0, 1, 32], [0, 0, 0, 32]]
    assert held.tokens[1, 4, 0].tolist() == [32, 0, 0, 0]
