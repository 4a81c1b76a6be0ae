"""The outputs of upstream's own code on small checkpoints. `flowcache_compress` is with the KV tests."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file

from inference.families.magi.cleaning import clean_caption
from inference.families.magi.tiling import TiledVAE

CASES = sorted(path.name for path in (Path(__file__).parents[2] / "data/parity/cases").iterdir())


@pytest.mark.filterwarnings("ignore:FlowCache starved")
@pytest.mark.parametrize("name", [name for name in CASES if name != "flowcache_compress"])
def test_case(case, relative_error, name):
    case = case(name)
    out = case.run()
    assert relative_error(out.latents, case.tensors["latents"]) <= case.info["tolerance"]
    assert out.stats["chunk_runs"] <= case.info["chunk_forwards"]
    if "computed_steps" in case.info:
        assert json.loads(json.dumps(out.stats["computed_steps"])) == case.info["computed_steps"]


def test_guidance_makes_no_unused_run(case):
    assert case("base_t2v").run().stats["chunk_runs"] <= 269


def test_from_prompt_text_to_frames(case, relative_error):
    case = case("distill_t2v")
    out = case.pipeline()(case.info["prompt"], latents=case.tensors["noise"])
    assert relative_error(out.latents, case.tensors["latents"]) <= case.info["tolerance"]
    assert out.frames.shape == (48, 48, 80, 3)
    assert np.abs(out.frames[::6].astype(int) - case.tensors["frames_every_6th"].numpy()).max() <= 1


def test_prompt_cleaning(parity):
    for pair in json.loads((parity / "units/prompt_cleaning.json").read_bytes()):
        assert clean_caption(pair["prompt"]) == pair["cleaned"]


@pytest.mark.parametrize("name", ["vae", "vae_proj"])
def test_vae(parity, relative_error, name):
    unit, vae = load_file(parity / f"units/{name}.safetensors"), TiledVAE(str(parity / "checkpoints" / name))
    assert relative_error(vae.encode(unit["small.video"]), unit["small.encoded"][0]) <= 1e-5
    assert relative_error(vae.encode(unit["small.video"][:1]), unit["small.image_encoded"][0]) <= 1e-5
    assert relative_error(vae.decode_values(unit["small.latents"][0].float()), unit["small.decoded"]) <= 1e-5


def test_tiled_vae(parity, relative_error):
    unit, vae = load_file(parity / "units/vae_proj.safetensors"), TiledVAE(str(parity / "checkpoints/vae_proj"))
    video = unit["tiled.video_div8"].repeat_interleave(8, 1).repeat_interleave(8, 2)
    assert relative_error(vae.encode(video), unit["tiled.encoded"][0]) <= 1e-5
    decoded = vae.decode_values(unit["tiled.latents"][0].float())
    assert relative_error(decoded[::5, ::5, ::5], unit["tiled.decoded_every_5th"]) <= 1e-5
