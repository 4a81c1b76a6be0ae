"""Sweeps of timed prompts, and sweeps without a reference."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import imageio.v3 as iio
import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup

from inference.cli.main import main
from inference.evaluation.motion import motion
from inference.sweep import load_results
from inference.sweep.folder import Folder
from inference.sweep.report.commands import case_command
from inference.sweep.worlds import recall_world
from tests.cli.sweep.common import stamps

following = recall_world("nano").following
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::inference.errors.MagiflowWarning")]

RIGHT, UP = "a red circle moves right", "a red circle\nmoves up, isn't it 100%"
SMALL = ("num_frames=24", "num_inference_steps=4", "device=cpu")


def sweep(folder, lines, *arguments):
    file = folder.parent / "prompts.jsonl"
    file.write_text("\n".join(map(json.dumps, lines)))
    return main(["sweep", "--prompts", str(file), "-o", str(folder), *arguments])


def test_timed_prompts_are_scored_without_a_reference_and_their_command_repeats_them(tmp_path, nano, capsys):
    folder, cues = tmp_path / "runs", [(0, RIGHT), (0.6, UP)]
    lines = [{"prompt": cues}, {"prompt": RIGHT}]
    assert sweep(folder, lines, *SMALL, "reference=none", "kv=window", "kv.budget=0.5") == 0
    assert "By Follows prompt" in capsys.readouterr().out
    results = load_results(folder)
    assert list(results["setting"].unique()) == ["defaults", "kv=window kv.budget=0.5"]
    assert results[["psnr", "ssim"]].isna().all(axis=None)
    assert all(path.name.endswith(".held.npz") for path in folder.rglob("*.npz"))
    assert (folder / "over_time.png").read_bytes().startswith(b"\x89PNG")

    row = results.dropna(subset="later_prompts").iloc[0]
    frames = np.concatenate(list(nano.variant(*SMALL).stream(cues)))
    by_chunk = [following(chunk, prompt) for chunk, prompt in zip(np.split(frames, 3), [RIGHT, RIGHT, UP], strict=True)]
    assert row["following_by_chunk"] == pytest.approx([np.nan if x is None else x for x in by_chunk], nan_ok=True)
    assert (row["motion"], row["change_frames"]) == (pytest.approx(motion(frames)), [16])
    written = pd.read_csv(folder / "results.csv").loc[row.name, "motion_by_chunk"]
    assert list(map(float, written.split())) == pytest.approx(row["motion_by_chunk"], rel=1e-5)

    data = json.loads(BeautifulSoup((folder / "report.html").read_text("utf-8"), "html.parser").script.string)
    command = f"{dict(data['cases'])[row['case']]['command']} {data['settings'][0][1]['arguments']} -o again/"
    script = f'magiflow() {{ "{sys.executable}" -m inference "$@"; }}; {command}'
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[3])}
    subprocess.run(["sh", "-c", script], cwd=tmp_path, env=environment, check=True)
    assert np.array_equal([iio.imread(path) for path in sorted(tmp_path.glob("again/*.png"))], frames)

    before = stamps(folder)
    assert sweep(folder, lines[:1], *SMALL, "--no-baselines") == 0
    assert "Section 2 of 2, against exact" in capsys.readouterr().out
    assert before.items() < stamps(folder).items()


def test_wans_prompts_change_where_the_sweep_marks_them(tmp_path, small_wan, no_plots):
    folder, overrides = tmp_path / "runs", [*small_wan.overrides, "num_frames=45"]
    lines = [{"prompts": ["a fox", "a cat", "a dog"]}]
    assert sweep(folder, lines, *overrides, "model.sampler.sink_frames=0,3", "reference=none") == 0
    results = load_results(folder)
    assert len(results) == 2
    row = results[results["model.sampler.sink_frames"] == 0].iloc[0]
    pipe = small_wan.pipeline("num_frames=45", "model.sampler.sink_frames=0")
    timed = np.concatenate(list(pipe.stream([(0, "a fox"), (15 / 16, "a cat"), (30 / 16, "a dog")])))
    assert row["motion"] == pytest.approx(motion(timed))
    for later, frame in enumerate(row["change_frames"], start=1):
        unchanged = np.concatenate(list(pipe.stream([(0, "a fox"), (15 / 16, "a cat")][:later])))
        assert (timed != unchanged).any(axis=(1, 2, 3)).argmax() == frame
    assert row["change_frames"] == [21, 33]


def test_a_released_folder_with_seconds_as_its_length_is_added_to(tmp_path, no_plots):
    folder = shutil.copytree(Path(__file__).parents[2] / "data/released/sweep-seconds", tmp_path / "runs")
    before, overrides = stamps(folder), ("seconds=0.33", "kv=window", "num_inference_steps=4", "device=cpu")
    assert sweep(folder, [{"prompt": RIGHT}], *overrides, "seed=0,1") == 0
    assert before.items() < stamps(folder).items()
    assert list(load_results(folder)["seed"]) == [0, 1] * 3


@pytest.mark.parametrize(
    ("line", "arguments", "message"),
    [
        ({"prompt": RIGHT}, ["reference=none", "--metric", "vmaf"], "--metric vmaf needs a reference"),
        ({"prompt": RIGHT}, ["reference=none", "--objective", "psnr"], "--objective psnr is not a column"),
        ({"prompt": RIGHT}, ["reference=None"], "must be none, or overrides"),
        ({"prompt": [[0, RIGHT], [0.01, "a cat"]]}, [], "0.01"),
    ],
)
def test_bad_input_is_refused_before_anything_is_made(tmp_path, capsys, line, arguments, message):
    assert sweep(tmp_path / "runs", [line], *SMALL, *arguments) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "runs").exists()


@pytest.mark.usefixtures("no_plots")
def test_cues_with_options_make_cases_of_their_own_in_a_sweep_and_in_a_batch(tmp_path):
    plain, folder = [[0, RIGHT], [0.33, RIGHT]], tmp_path / "runs"
    directed = [[0, RIGHT, {"seed": 4}], [0.33, "a blue square moves up", {"cut": True}], [0.67, None, {"seed": 7}]]
    lines = [{"prompt": cues} for cues in (plain, [plain[0], [*plain[1], {"cut": True}]], directed)]
    assert sweep(folder, lines, *SMALL, "reference=none", "--timed", "0") == 0
    results = [json.loads(path.read_text()) for path in folder.glob("videos/*/*.json")]
    assert len(results) == 3
    [result] = (one for one in results if len(one["changes"]) == 2)
    assert (result["change_frames"], result["changes"][1]) == ([8, 16], [0.67, "a blue square moves up"])
    command = case_command(Folder(folder), result, {})
    assert "'0.33: [cut=true] a blue square moves up' '0.67: [seed=7]'" in command

    batch = ["generate", "--batch", str(tmp_path / "prompts.jsonl"), "-o", str(tmp_path / "batch"), *SMALL]
    assert main(batch) == 0
    made = {path: path.stat().st_mtime_ns for path in (tmp_path / "batch").glob("*.mp4")}
    assert main(batch) == 0
    assert made == {path: path.stat().st_mtime_ns for path in made}
    assert len({path.read_bytes() for path in made}) == 3
