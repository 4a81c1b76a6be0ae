import shutil

import numpy as np
import pytest
import torch
from hydra.utils import get_object
from omegaconf import OmegaConf
from safetensors.torch import load_file

import inference
from inference.config.compose import compose, target_of
from inference.evaluation.metrics import psnr
from tests.released import program, stored

DATA = stored.DATA
CONFIGS = sorted(path.relative_to(DATA / "configs") for path in (DATA / "configs").glob("*/[!_]*.yaml"))


@pytest.mark.filterwarnings("ignore::inference.MagiflowWarning")
def test_a_program_against_the_released_names_gives_the_released_results():
    found = program.results()
    with np.load(DATA / "program.npz") as expected:
        assert set(found) == set(expected)
        for name, value in found.items():
            if name.endswith(".frames"):
                assert psnr(value, expected[name]) > 60, name
            else:
                assert value == pytest.approx(expected[name], rel=1e-9 if name.endswith(".work") else 1e-3), name


@pytest.mark.parametrize(
    ("name", "tolerance"), [("int8", 5e-3), ("int4", 1e-4), ("fp8", 3e-2), ("onnx", 1e-4), ("gated_delta", 1e-4)]
)
def test_stored_weights_give_the_released_latents(name, tolerance, relative_error):
    if name == "onnx":
        pytest.importorskip("onnxruntime", reason="needs the onnx extra")
    expected = load_file(DATA / "expected.safetensors")[name]
    assert relative_error(stored.latents(*stored.uses(name)), expected) < tolerance


def test_a_stopped_run_carries_on(tmp_path, relative_error):
    folder = shutil.copytree(DATA / "resume", tmp_path / "resume")
    stream = inference.load(*stored.RESUMED).stream(stored.PROMPT, resume=folder)
    chunks = stream.latents()
    first = next(chunks)
    assert stream.sampler.step == 10
    # Another CPU may round a few of the 4-bit codes the other way.
    assert relative_error(torch.cat([first, *chunks], 1), load_file(DATA / "expected.safetensors")["resume"]) < 2e-3


@pytest.mark.parametrize("config", CONFIGS, ids=str)
def test_a_copied_config_names_what_it_named(config):
    group, original = config.parent.name, config.stem.removeprefix("my_")
    copied = compose([f"hydra.searchpath=['{DATA / 'configs'}']", f"{group}={config.stem}"])
    built_in = compose([f"{group}={original}"])
    if group == "model":
        old = OmegaConf.load(DATA / "configs/model/_my_magi.yaml").model
        assert copied.geometry == built_in.geometry
        assert get_object(old.vae._target_) is target_of(copied.model.vae) is target_of(built_in.model.vae)
        assert get_object(old.text_encoder._target_) is target_of(built_in.model.text_encoder)
    else:
        named = OmegaConf.load(DATA / "configs" / config)._target_
        assert get_object(named) is target_of(getattr(copied, group)) is target_of(getattr(built_in, group))
