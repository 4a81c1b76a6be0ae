"""What a sweep measures and stores, held against the pipeline itself."""

import csv
import json
import os
import subprocess
import sys
import types
from pathlib import Path

import imageio.v3 as iio
import numpy as np
import pytest

from inference.checkpoint import text
from inference.cli.main import main
from inference.config.compose import instantiate
from inference.engine import loading
from inference.evaluation.metrics import psnr, ssim
from inference.evaluation.motion import motion
from inference.evaluation.vmaf import vmaf
from inference.media.writer import write_video
from inference.sweep import load_results, summarise
from inference.sweep.worlds import recall_world
from inference.worlds.nano.recall import RECALL_OVERRIDES, RecallClip
from tests.cli.sweep.common import AWKWARD, METHOD, PLAIN, SMALL, page, sweep

following = recall_world("nano").following
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::inference.errors.MagiflowWarning")]


def regenerated(folder, row, output):
    """The frames that the page's command for this result gives, as a shell splits it."""
    data = json.loads(page(folder).script.string)
    (setting,) = [each for name, each in data["settings"] if name in row["video"]]
    case = dict(data["cases"])[row["case"]]
    command = f"{case['command']} {setting['arguments']} {case['overrides']}"
    words = subprocess.run(["sh", "-c", f"printf '%s\\0' {command}"], capture_output=True, text=True).stdout
    assert main([*words.split("\0")[1:-1], "-o", f"{output}/"]) == 0
    return np.stack([iio.imread(path) for path in sorted(output.glob("*.png"))])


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
    assert {case["prompt"] for _, case in json.loads(data.string)["cases"]} == {PLAIN, AWKWARD}


def test_the_report_is_offline_and_shows_starvation(first):
    soup = page(first.folder)
    assert not soup(src=True)
    assert [tag["href"] for tag in soup("link")] == ["data:,"]
    assert "4 starved" in soup.text
    assert f"{summarise(first.results)['psnr'][1]:.1f}" in [tag.text for tag in soup(class_="value")]


def test_a_users_lossy_attention_is_measured_against_the_exact_run(later, monkeypatch, nano):
    def lossy(keep):
        return lambda queries, blocks: keep * exact(queries, blocks)

    exact = instantiate(nano.settings.attention)
    monkeypatch.setitem(sys.modules, "mine", types.SimpleNamespace(lossy=lossy))
    assert sweep(later, "attention._target_=mine.lossy", "+attention.keep=0.8,0.9") == 0
    rows = load_results(later).dropna(subset="attention.keep")
    own = nano.variant(*SMALL, "attention._target_=mine.lossy", "+attention.keep=0.8")(PLAIN).frames
    assert list(rows["reference"]) == ["exact"] * 2
    assert rows["psnr"].iloc[0] == pytest.approx(psnr(own, nano.variant(*SMALL)(PLAIN).frames))


def test_a_plug_ins_savings_are_counted_and_get_a_baseline(later, monkeypatch):
    def shallow(settings, device):
        dit = loading.torch_denoiser(settings, device)
        del dit.layers[2:]
        return dit

    monkeypatch.setitem(sys.modules, "mine", types.SimpleNamespace(shallow=shallow))
    assert sweep(later, "denoiser._target_=mine.shallow") == 0
    summary = summarise(load_results(later).query("seed == 0 and prompt == @PLAIN")).set_index("setting")
    row = summary.loc["denoiser._target_=mine.shallow"]
    assert row["flops"] / summary["flops"]["exact"] == pytest.approx(2 / 5, abs=0.03)
    assert (row["reference"], row["baseline"], row["gain_pairs"]) == ("exact", "num_inference_steps=4", 1)


def test_a_method_that_is_anothers_baseline_stays_a_method(later):
    assert sweep(later, *METHOD.split(), "kv=native,window", "reference=kv=native") == 0
    assert set(load_results(later).query("setting == @METHOD")["role"]) == {"method"}


def test_all_prompts_are_encoded_with_one_load(later, monkeypatch):
    loads, load = [], text.LoadedT5
    monkeypatch.setattr(text, "LoadedT5", lambda *a, **named: loads.append(a) or load(*a, **named))
    as_large = ("model.text_encoder.keep_loaded=false", f"model.text_encoder.cache_dir={later}/cache")
    assert sweep(later, *as_large, "num_frames=8", prompts=["a red square", "a blue circle", "a green shape"]) == 0
    assert len(loads) == 1


def test_images_and_clips_are_continued_and_their_commands_give_the_scored_frames(tmp_path, nano, no_plots, capsys):
    clip = nano(PLAIN, num_frames=8, num_inference_steps=4).frames
    iio.imwrite(tmp_path / "it's $a.png", clip[0])
    iio.imwrite(tmp_path / "other.png", clip[7])
    write_video(tmp_path / "clip.mp4", clip, 24)
    shots = [{"prompt": "-red", "image": name} for name in ("it's $a.png", "other.png")]
    shots += [{"prompt": "a=red", "video": "clip.mp4"}]
    (tmp_path / "shots.jsonl").write_text("\n".join(map(json.dumps, shots)))
    folder, small = tmp_path / "runs", ["num_frames=8", "num_inference_steps=4", "device=cpu", "seed=3"]
    arguments = ["--prompts", str(tmp_path / "shots.jsonl"), "-o", str(folder), "--vbench", "--metric", "vmaf"]
    assert main(["sweep", *arguments, *small, "--metric", "motion"]) == 0
    assert "To make: 3 videos, of about" in capsys.readouterr().err
    results = load_results(folder)
    assert sorted(Path(source).name for source in results["source"]) == ["clip.mp4", "it's $a.png", "other.png"]
    for index, row in results.iterrows():
        scored = np.load((folder / row["video"]).with_suffix(".npz"))["frames"]
        assert regenerated(folder, row, tmp_path / f"again{index}").tolist() == scored.tolist()
        assert (row["vmaf"], row["motion"]) == (vmaf(scored, scored), motion(scored))
    assert sorted(path.name for path in folder.glob("vbench/*/*")) == ["-red-0.mp4", "-red-1.mp4", "a=red-0.mp4"]


def test_recall_against_full_history(tmp_path, nano, no_plots, monkeypatch):
    monkeypatch.chdir(tmp_path)  # a recall clip's command is run in the report's folder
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
    assert regenerated(tmp_path, rows.loc["method"], tmp_path / "again").tolist() == own.tolist()
