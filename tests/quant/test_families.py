"""What every scheme must do on every family."""

import pytest
import torch

from inference.config.compose import quoted
from inference.engine.loading import save_quantised
from inference.planning.weights import dit_bytes


@pytest.fixture(scope="module", params=["magi", "wan"])
def family(request, nano, small_wan):
    """A pipeline, a call, and that call's exact latents."""
    pipe = nano if request.param == "magi" else small_wan.pipeline()
    clip = {"num_frames": 8, "num_inference_steps": 8} if request.param == "magi" else {"num_frames": 21}
    call = {"prompt": "a blue square moves up", "output_type": "latent", **clip}
    return pipe, call, pipe(**call).latents


@pytest.mark.slow
@pytest.mark.parametrize(("scheme", "limit"), [("fp8", 0.15), ("int8", 0.1), ("int4", 0.3)])
def test_a_scheme_stays_close_holds_the_planned_bytes_and_is_saved_as_it_is(
    family, relative_error, tmp_path, scheme, limit
):
    plain, call, exact = family
    quick = ("quant.prompts=[a red circle moves right]", "quant.steps=4", "quant.size=64")
    groups = ["quant.group_size=32"] * (scheme == "int4" and plain.settings.geometry.mlp_width % 64 > 0)
    pipe = plain.variant(f"quant={scheme}", *quick, *groups)
    latents = pipe(**call).latents
    assert 0 < relative_error(latents, exact) < limit
    held = sum(tensor.nbytes for tensor in pipe.denoiser.state_dict().values())
    assert held == pytest.approx(dit_bytes(pipe.settings).total, rel=0.01)

    if not pipe.settings.model.quantised(scheme)[1]:  # not MAGI-1's FP8, which is saved in bf16 as its release is
        save_quantised(pipe.settings, pipe.device, tmp_path)
        assert torch.equal(plain.variant(f"model.weights={quoted(tmp_path)}")(**call).latents, latents)
