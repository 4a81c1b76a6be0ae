import importlib.util
import re
import subprocess
import sys
import types

import imageio_ffmpeg
import numpy as np
import pytest
import torch
from huggingface_hub import try_to_load_from_cache
from scipy.ndimage import gaussian_filter
from skimage.data import astronaut
from torch import nn

from inference.errors import InputError
from inference.evaluation.learned import DINO, Drift, Lpips
from inference.evaluation.metrics import psnr
from inference.evaluation.motion import motion
from inference.evaluation.vmaf import vmaf

PHOTO = astronaut()


def pan(speed, frames=6, height=64, width=96):
    return np.stack([PHOTO[60 : 60 + height, 130 + speed * i :][:, :width] for i in range(frames)])


def blurred(clip):
    return gaussian_filter(clip, (0, 1.5, 1.5, 0))


def test_vmaf_is_what_ffmpeg_prints_for_two_files(tmp_path):
    reference = pan(2)
    inputs = []
    for name, clip in (("own", blurred(reference)), ("reference", reference)):
        luma = (16 + 219 / 255 * clip @ [0.2126, 0.7152, 0.0722]).round()
        np.stack([luma, *[np.full_like(luma, 128)] * 2], 1).astype(np.uint8).tofile(tmp_path / name)
        inputs += ["-f", "rawvideo", "-pix_fmt", "yuv444p", "-s", "96x64", "-i", tmp_path / name]
    command = [imageio_ffmpeg.get_ffmpeg_exe(), *inputs, "-lavfi", "libvmaf", "-f", "null", "-"]
    printed = re.search(r"VMAF score: (\S+)", subprocess.run(command, capture_output=True, text=True).stderr)[1]
    assert vmaf(iter(blurred(reference)), reference) == pytest.approx(float(printed), abs=0.1)
    assert vmaf(pan(0), pan(0)) == pytest.approx(97.4, abs=0.1)


def test_vmaf_minds_blur_more_than_psnr_does():
    clip = pan(2)
    darker = (clip * 0.97 - 12).clip(0).astype(np.uint8)
    assert psnr(darker, clip) < psnr(blurred(clip), clip)
    assert vmaf(darker, clip) > vmaf(blurred(clip), clip) + 20


@pytest.mark.parametrize(
    ("own", "other", "message"),
    [
        (pan(1), pan(1, frames=5), "differ in length"),
        (pan(1), pan(1, width=64), "same size"),
        (pan(1, height=16), pan(1, height=16), "96x16 are too small"),
        (pan(1) / 255, pan(1), "Give uint8"),
        ([], [], "no frames"),
    ],
)
def test_vmaf_refuses_clips_that_do_not_pair(own, other, message):
    with pytest.raises(InputError, match=message):
        vmaf(own, other)


@pytest.mark.parametrize(("speed", "side"), [(0, 64), (1, 64), (3, 128), (6, 320)])
def test_motion_is_a_pans_speed(speed, side):
    assert motion(pan(speed, 3, side, side)) == pytest.approx(speed, rel=0.1)


def test_grain_is_little_motion():
    grain = np.random.default_rng(0).normal(0, 3, pan(0).shape)
    assert motion((pan(0) + grain).clip(0, 255).astype(np.uint8)) < 0.2


@pytest.mark.skipif(
    not isinstance(try_to_load_from_cache(DINO, "model.safetensors"), str), reason=f"needs `hf download {DINO}`"
)
@pytest.mark.slow
def test_drift_is_the_cosine_distance_of_dinov2s_own_features():
    from transformers import AutoImageProcessor

    drift, clip = Drift(), pan(20, frames=11)
    with torch.no_grad():
        pixels = AutoImageProcessor.from_pretrained(DINO)(list(clip[[0, 8, 10]]), return_tensors="pt")
        tokens = nn.functional.normalize(drift.network(**pixels).last_hidden_state[:, 0])
    assert drift(iter(clip)) == pytest.approx(1 - float((tokens[1:] @ tokens[0]).mean()), abs=2e-3)
    assert drift(clip[[0, 0]]) == pytest.approx(0, abs=1e-6)


def random_alexnet(**_):
    layers = []
    for index, shape in enumerate([(3, 64, 11, 4, 2), (64, 192, 5, 1, 2), (192, 384, 3), (384, 256, 3), (256, 256, 3)]):
        layers += [nn.Conv2d(*shape, *(1, 1)[: 5 - len(shape)]), nn.ReLU(), *[nn.MaxPool2d(3, 2)] * (index < 2)]
    return types.SimpleNamespace(features=nn.Sequential(*layers))


@pytest.mark.skipif(not importlib.util.find_spec("lpips"), reason="needs the package lpips")
def test_lpips_follows_its_definition_on_a_random_backbone(monkeypatch):
    torch.manual_seed(0)
    backbone = random_alexnet()
    models = types.SimpleNamespace(alexnet=lambda **_: backbone)
    monkeypatch.setitem(sys.modules, "torchvision", types.SimpleNamespace(models=models))
    metric, clips = Lpips(), (blurred(pan(2)), pan(2))
    mean, std = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
    x = ((torch.tensor(np.concatenate(clips)) / 255 - mean) / std).movedim(-1, 1)
    expected, weights = 0, iter(metric.network.lins)
    for layer in backbone.features:
        x = layer(x)
        if isinstance(layer, nn.ReLU):
            own, other = nn.functional.normalize(x).chunk(2)
            expected += (next(weights).model[1].weight * (own - other) ** 2).sum(1).mean().item()
    assert metric(*clips) == pytest.approx(expected, rel=1e-3)
    assert metric(clips[0], clips[0]) == 0


def test_a_missing_lpips_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "lpips", None)
    with pytest.raises(InputError, match=r"\.\[lpips\]"):
        Lpips()
