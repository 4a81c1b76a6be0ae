import re
import shutil

import pytest
import torch

from inference.config.compose import compose, quoted
from inference.engine import observing as calibration
from inference.engine.loading import open_dit
from inference.errors import InputError, MagiflowWarning
from inference.quant.formats import format_for
from inference.quant.options import calibration_settings
from inference.support.resources import bundled

CPU = torch.device("cpu")
QUICK = ("quant.prompts=[a red circle moves right]", "quant.steps=4")
CLIP = {"num_frames": 8, "num_inference_steps": 8, "output_type": "latent"}


@pytest.mark.cuda
@pytest.mark.parametrize(("scheme", "limit"), [("fp8", 0.15), ("int8", 0.1), ("int4", 0.3)])
@pytest.mark.parametrize("offload", [False, True])
def test_quantising_on_the_card(nano, relative_error, scheme, limit, offload, monkeypatch):
    monkeypatch.setattr(calibration, "RESIDENT_BYTES", 0)
    exact = nano("a blue square moves up", **CLIP).latents
    pipe = nano.variant(f"quant={scheme}", *QUICK, "device=cuda", "model.dtype=bfloat16", f"offload={offload}")
    assert 0 < relative_error(pipe("a blue square moves up", **CLIP).latents, exact) < limit


def test_streamed_calibration_holds_one_layer_and_measures_the_same():
    settings = calibration_settings(compose(["quant=int8", "quant.steps=4", "progress=false"]))
    reader, held = open_dit(settings), []
    streamed = calibration.streamed_dit(reader, CPU)

    def count(*_):
        held.append(sum(any(not p.is_meta for p in layer.parameters()) for layer in streamed.layers))

    for layer in streamed.layers:
        layer.attention.register_forward_pre_hook(count)
    got, expected = (calibration.observe(dit, reader.layout, settings, [], CPU) for dit in (streamed, reader.load(CPU)))
    assert set(held) == {1}
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def test_statistics_are_peaks_and_blocks_of_second_moments():
    x = torch.randn(3, 20, 600, generator=torch.Generator().manual_seed(0))
    observer = calibration.Observer(600, CPU)
    for rows in x:
        observer(None, (rows[None],))
    got, rows = observer.statistics(), x.flatten(0, 1)
    assert torch.equal(got.peak, rows.abs().amax(0))
    torch.testing.assert_close(got.moments[1], (rows.T @ rows / 60)[200:400, 200:400])
    torch.testing.assert_close(got.mean_square, rows.square().mean(0))


@pytest.mark.slow
def test_calibration_is_cached_for_what_it_depends_on(tmp_path):
    weights = shutil.copytree(bundled("assets") / "nano" / "inference_weight.distill", tmp_path / "weights")

    def files_after(*overrides):
        places = [f"cache_dir={quoted(tmp_path)}", f"model.weights={quoted(weights)}"]
        settings = compose(["quant=int8", *places, "quant.steps=4", "quant.prompts=[]", "progress=false", *overrides])
        calibration.calibrate(open_dit(settings), settings, CPU)
        return list((tmp_path / calibration.CACHE_FOLDER).iterdir())

    (first,) = files_after()
    assert files_after("quant=int4", "seed=3", "height=96", "num_inference_steps=16", "kv=full") == [first]
    assert len(files_after(QUICK[0])) == 2
    size = first.stat().st_size
    first.write_bytes(first.read_bytes()[:100])
    with pytest.warns(MagiflowWarning, match="damaged"):
        assert len(files_after()) == 2
    assert first.stat().st_size == size
    (weights / "model.safetensors").touch()
    assert len(files_after()) == 3


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("quant=int4 quant.group_size=48", "Use a divisor of 64"),
        ("quant=int4 quant.group_size=0", "quant.group_size=0"),
        ("quant=int8 quant.size=100", "not a multiple of 16"),
        ("quant=int8 quant.steps=many", "quant.steps='many'"),
        ("quant=int8 quant.prompts=7", "a file's path or a list"),
        ("quant=int8 +quant.alpha=1", "Unknown key 'quant.alpha'"),
        ("quant.scheme=int2", "Choose from none, fp8, int8, int4"),
        ("quant=int4 model=magi_4.5b_distill_quant", "Choose the model without _quant"),
    ],
)
def test_bad_settings_are_refused_without_weights(overrides, message):
    with pytest.raises(InputError, match=re.escape(message)):
        format_for(compose(overrides.split()))
