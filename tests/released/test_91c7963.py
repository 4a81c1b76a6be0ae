import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from inference.cli.main import main
from inference.evaluation.metrics import psnr
from tests.released import stored_91c7963 as stored


def frames_in(folder):
    return np.stack([np.asarray(Image.open(path)) for path in sorted(folder.glob("*.png"))])


def test_a_record_gives_its_frames_again(tmp_path):
    assert main(["generate", "--like", str(stored.DATA / "fast"), "-o", str(tmp_path / "again")]) == 0
    assert psnr(frames_in(tmp_path / "again"), frames_in(stored.DATA / "fast")) > 50


def test_a_batch_folder_is_finished_and_can_grow(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(stored.DATA, tmp_path / "copy"))
    assert main([*stored.BATCH, "seed=0,1,2"]) == 0
    assert "2 finished, 1 to make" in capsys.readouterr().err
    for video in (stored.DATA / "batch").glob("*.mp4"):
        assert (tmp_path / "copy" / "batch" / video.name).read_bytes() == video.read_bytes()


@pytest.mark.parametrize("name", stored.WAN_METHODS)
def test_a_stopped_run_of_wan_carries_on_through_a_new_prompt(tmp_path, monkeypatch, relative_error, name):
    monkeypatch.chdir(stored.WAN_CHECKPOINTS)
    stream = stored.wan_stream(name, shutil.copytree(stored.DATA / f"resume-{name}", tmp_path / "resume"))
    assert stream.sampler.step == 8
    expected = load_file(stored.DATA / "expected.safetensors")[name]
    assert relative_error(torch.cat(list(stream.latents()), 1), expected) < 1e-4
