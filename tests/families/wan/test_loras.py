"""`lora=` and `model.lora` in a call, a record, a sweep and a quantised folder."""
# ruff: noqa: F811  # the fixtures are imported

import json
import shutil
import warnings
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from inference import InputError, MagiflowWarning
from inference.cli.main import main
from inference.config.compose import compose, quoted
from inference.config.replay import replay
from inference.config.revisions import pinned
from inference.quant.stored import STAMP
from inference.sweep import load_results
from tests.families.wan.loras import (  # noqa: F401
    RANK,
    base,
    by_hand,
    case,
    factors,
    kohya,
    named,
    saved,
    small_slabs,
    style,
    weights,
)

pytestmark = pytest.mark.slow

LONGLIVE = Path(__file__).parents[2] / "data" / "wan" / "checkpoints" / "longlive"


def test_two_loras_at_different_strengths_equal_weights_merged_by_hand(case, base, style, tmp_path, relative_error):
    second = saved(kohya(factors(base, 1), 2.0), tmp_path / "second.safetensors")
    merged = by_hand(by_hand(base, factors(base, 0), 0.7), factors(base, 1), 1.5 * 2 / RANK)
    torch.save({"generator": merged}, tmp_path / "merged.pt")
    expected = case.run(case.pipeline(f"model.weights={quoted(tmp_path / 'merged.pt')}", "model.lora=null")).latents
    got = case.run(case.pipeline(f"lora=[{style},{second}]", "lora_strength=[0.7,1.5]")).latents
    assert relative_error(got, expected) < 1e-5
    assert relative_error(case.tensors["latents"], expected) > 0.05


def test_a_variant_and_a_record_follow_the_lora(case, base, style, tmp_path):
    pipe = case.pipeline()
    plain, styled = case.run(pipe), case.run(pipe.variant(f"lora={style}", "lora_strength=0.5"))
    assert torch.equal(case.run(pipe.variant(f"lora={style}", "lora_strength=0")).latents, plain.latents)
    assert not torch.equal(styled.latents, plain.latents)
    assert styled.record["weights"] != plain.record["weights"]
    recorded = json.loads(json.dumps(styled.record["config"]))
    assert replay(recorded, [], [])[0].loras == ((str(tmp_path / "style.safetensors"), 0.5),)
    del recorded["lora"], recorded["lora_strength"]
    assert replay(recorded, [], [])[0].loras == ()
    assert pinned({"lora": ["hf://a/b/c.pt"]}, {"a/b": "123"}) == {"lora": ["hf://a/b@123/c.pt"]}


@pytest.mark.usefixtures("no_plots")
def test_a_sweep_varies_the_lora_and_notices_a_retrained_one(small_wan, base, style, tmp_path, capsys):
    (tmp_path / "prompts.txt").write_text("a red circle\n")
    command = ["sweep", "--prompts", str(tmp_path / "prompts.txt"), "-o", str(tmp_path / "runs"), *small_wan.overrides]
    command += ["num_frames=9", f"lora=null,{style}", "lora_strength=0.25,2", "reference=lora=null lora_strength=1.0"]
    assert main(command) == 0
    plain, weak, strong = load_results(tmp_path / "runs").sort_values("psnr", ascending=False).itertuples()
    assert (float(weak.lora_strength), float(strong.lora_strength)) == (0.25, 2)
    assert plain.psnr == 100 > weak.psnr > strong.psnr + 5
    saved(named(factors(base, 1)), tmp_path / "style.safetensors")
    assert main(command) == 2
    assert "style.safetensors" in capsys.readouterr().err


def test_a_lora_is_merged_before_rounding_and_a_quantised_folder_refuses_it(small_wan, base, style, tmp_path):
    quant = ("quant=int8", "quant.size=32", "quant.steps=1")
    torch.save(by_hand(base, factors(base, 0), 2), tmp_path / "merged.pt")

    def run(*overrides):
        return small_wan.pipeline(*quant, *overrides)("a red circle", num_frames=9, output_type="latent").latents

    run(f"lora={style}")  # its calibration must not serve another strength
    merged = run(f"lora={style}", "lora_strength=2")
    fresh = f"cache_dir={quoted(tmp_path / 'cache')}"
    assert torch.equal(merged, run(f"lora={style}", "lora_strength=2", fresh))
    expected = run(f"model.weights={quoted(tmp_path / 'merged.pt')}", "model.lora=null")
    torch.testing.assert_close(merged, expected, atol=0.05, rtol=0)
    folder = tmp_path / "int8"
    assert main(["quantize", *small_wan.overrides, *quant, f"lora={style}", "lora_strength=2", "-o", str(folder)]) == 0
    assert torch.equal(run(f"model.weights={quoted(folder)}"), merged)
    with pytest.raises(InputError, match="quantised already, so lora= cannot be merged"):
        run(f"model.weights={quoted(folder)}", f"lora={style}")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model=nano lora=a.pt", "nano takes no LoRAs"),
        ("lora=[a,b] lora_strength=[1]", "one for each"),
        ("lora=a lora_strength=strong", "must be a number"),
        ("lora=a lora_strength=nan", "must be a number"),
        ("lora=a lora_strength=null", "must be a number"),
        ("model.lora_alpha=1e300", "must be a number near the LoRA's rank"),
        ("model.lora_alpha=-inf", "must be a number near the LoRA's rank"),
        ("lora=[a,3]", "must be a file"),
        ("lora=''", "must be a file"),
    ],
)
def test_bad_settings_are_refused_at_once(overrides, message):
    with pytest.raises(InputError, match=message):
        compose(["model=self_forcing", *overrides.split()])


def test_a_strength_without_a_lora_is_warned_of():
    with pytest.warns(MagiflowWarning, match="lora_strength=0.5 has no effect"):
        compose(["model=longlive", "lora_strength=0.5"])


def test_a_style_in_place_of_longlives_lora_is_refused(case, base, style, tmp_path):
    with pytest.raises(InputError, match=r"take the place of LongLive's own.*give it as lora="):
        weights(case, f"model.lora={style}", "model.lora_alpha=256")
    replaced = weights(case, f"model.lora={style}", "model.lora_alpha=null")
    torch.testing.assert_close(replaced, by_hand(weights(case, "model.lora=null"), factors(base, 0), 1))
    wide = {"blocks.0.self_attn.q": (torch.zeros(256, 64), torch.zeros(64, 256))}
    torch.save({"generator_lora": named(wide, lambda module: f"base_model.model.{module}")}, tmp_path / "own.pt")
    copy = shutil.copy(LONGLIVE / "models/lora.pt", tmp_path / "copy.pt")
    with warnings.catch_warnings(action="error"):
        weights(case, f"model.lora={quoted(tmp_path / 'own.pt')}", "model.lora_alpha=256")
        torch.testing.assert_close(weights(case, f"model.lora={quoted(copy)}"), base, atol=0, rtol=0)


def test_a_quantised_folder_refuses_a_model_lora_that_it_was_not_made_with(small_wan, style, tmp_path):
    folder, quant = tmp_path / "int8", ("quant=int8", "quant.size=32", "quant.steps=1")
    assert main(["quantize", *small_wan.overrides, *quant, "-o", str(folder)]) == 0

    def open_with(lora):
        overrides = [*small_wan.overrides, f"model.weights={quoted(folder)}", f"model.lora={lora}"]
        return compose(overrides).family.open_weights()

    moved = shutil.copy(compose(small_wan.overrides).model.lora, tmp_path / "moved.pt")
    with warnings.catch_warnings(action="error"):
        for lora in (quoted(moved), "auto", "null"):
            assert open_with(lora).folder == folder / "quantised"
    with pytest.raises(InputError, match=r"was quantised without model\.lora=.*Leave out model\.lora"):
        open_with(style)
    for absent in (quoted(tmp_path / "deleted.pt"), "hf://some/one/lora.pt"):
        with pytest.warns(MagiflowWarning, match="is not read"):
            open_with(absent)

    last = max(folder.rglob("*.safetensors"))
    stamp = json.loads(open_with("null").metadata[STAMP])
    del stamp["sources"]  # as ec7c2ad wrote it
    save_file({name: tensor.clone() for name, tensor in load_file(last).items()}, last, {STAMP: json.dumps(stamp)})
    with pytest.warns(MagiflowWarning, match="is not read"):
        open_with(style)
