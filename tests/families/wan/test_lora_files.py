"""A LoRA's file against weights that are merged by hand, in each way that trainers name its tensors."""
# ruff: noqa: F811  # the fixtures are imported

import json

import pytest
import torch

from inference import InputError
from inference.config.compose import compose, quoted
from tests.families.wan.loras import (  # noqa: F401
    MODULES,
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

LAYOUTS = {
    "comfy": (named, None, 1),
    "kohya": (lambda pairs: kohya(pairs, 2.0), None, 0.5),
    "kohya with a whole alpha": (lambda pairs: kohya(pairs, 8), None, 2),
    "diffusers": (lambda pairs: named(pairs, lambda module: f"transformer.{MODULES[module]}"), None, 1),
    "diffusers with an alpha": (lambda pairs: named(pairs, MODULES.get), {"transformer.lora_alpha": 12}, 3),
    "rsLoRA": (named, {"lora_alpha": 12, "use_rslora": True}, 6),
    "a named adapter": (lambda pairs: named(pairs, str, ("lora_A.default", "lora_B.default")), None, 1),
    "a hyphen in its name": (lambda pairs: named(pairs, str, ("lora_A.my-ink", "lora_B.my-ink")), None, 1),
    "bare factors": (lambda pairs: {name.removesuffix(".weight"): t for name, t in named(pairs).items()}, None, 1),
    "LyCORIS": (lambda pairs: named(pairs, lambda module: f"lycoris_{module.replace('.', '_')}"), None, 1),
    "a trainer's entry": (lambda pairs: named(pairs, lambda module: f"state_dict.model.{module}"), None, 1),
    "a pattern of alphas": (named, {"lora_alpha": 4, "alpha_pattern": {r"^blocks\.\d.*": 8, "head": 8}}, 2),
    "compiled": (lambda pairs: named(pairs, lambda module: f"base_model.model._orig_mod.{module}"), None, 1),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_trainers_names(case, base, tmp_path, layout):
    write, config, scale = LAYOUTS[layout]
    pairs, metadata = factors(base, 0), config and {"lora_adapter_metadata": json.dumps(config)}
    file = saved(write(pairs), tmp_path / "a.safetensors", metadata)
    torch.testing.assert_close(weights(case, f"lora={file}"), by_hand(base, pairs, scale))


def test_a_peft_folder_gives_its_alpha(case, base, tmp_path):
    pairs = factors(base, 0)
    saved(named(pairs, lambda module: f"base_model.model.{module}"), tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"lora_alpha": 8, "alpha_pattern": {"head": 4}}))
    head = {"head.head": pairs.pop("head.head")}
    torch.testing.assert_close(weights(case, f"lora={quoted(tmp_path)}"), by_hand(by_hand(base, pairs, 2), head, 1))


def test_differences_that_are_stored_whole(case, base, tmp_path):
    changed = {
        "blocks.0.norm3.diff": "blocks.0.norm3.weight",
        "blocks.0.ffn.2.diff_b": "blocks.0.ffn.2.bias",
        "blocks.1.diff_m": "blocks.1.modulation",
        "patch_embedding.diff": "patch_embedding.weight",
    }
    file = saved({name: torch.ones_like(base[target]) for name, target in changed.items()}, tmp_path / "a.safetensors")
    expected = base | {target: base[target] - 0.5 for target in changed.values()}
    torch.testing.assert_close(weights(case, f"lora={file}", "lora_strength=-0.5"), expected)


@pytest.mark.parametrize(
    ("name", "target", "shape"),
    [
        ("diffusion_model.blocks.1.modulation.diff", "blocks.1.modulation", (1, 6, 64)),
        ("lora_unet_blocks_1_modulation.diff", "blocks.1.modulation", (6, 64)),
        ("transformer.blocks.1.scale_shift_table.diff", "blocks.1.modulation", (1, 6, 64)),
        ("head.modulation.diff", "head.modulation", (1, 2, 64)),
        ("blocks.0.ffn.2.bias.diff", "blocks.0.ffn.2.bias", (64,)),
    ],
)
def test_a_difference_under_its_tensors_whole_name(case, base, tmp_path, name, target, shape):
    change = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    file = saved({name: change}, tmp_path / "a.safetensors")
    torch.testing.assert_close(weights(case, f"lora={file}"), base | {target: base[target] + change})


@pytest.mark.parametrize(
    "image_layers",
    [
        ("diffusion_model.blocks.0.cross_attn.k_img", "diffusion_model.blocks.0.cross_attn.v_img"),
        ("lora_unet_blocks_0_cross_attn_k_img", "lora_unet_img_emb_proj_1", "lora_unet_patch_embedding"),
        ("transformer.blocks.0.attn2.add_k_proj", "transformer.condition_embedder.image_embedder.ff.net.2"),
    ],
)
def test_a_lora_for_image_to_video_changes_the_shared_layers(case, base, tmp_path, image_layers):
    theirs = named({layer: (torch.ones(RANK, 144), torch.ones(64, RANK)) for layer in image_layers}, str)
    file = saved(named(factors(base, 0)) | theirs, tmp_path / "a.safetensors")
    torch.testing.assert_close(weights(case, f"lora={file}"), by_hand(base, factors(base, 0), 1))
    with pytest.raises(InputError, match="changes only layers that Wan's image-to-video model has"):
        weights(case, f"lora={saved(theirs, tmp_path / 'b.safetensors')}")


@pytest.mark.parametrize("strength", [1, 0.4, 0])
@pytest.mark.parametrize(
    ("ending", "shape"),
    [("dora_scale", (-1, 1)), ("dora_scale", (1, -1)), ("lora_magnitude_vector.default.weight", (-1,))],
)
def test_a_dora_sets_the_length_of_each_row_or_column(case, base, tmp_path, ending, shape, strength):
    pairs, by_column = factors(base, 0), shape[0] == 1
    tensors, summed, expected = kohya(pairs, 2.0), by_hand(base, pairs, 2 / RANK), dict(base)
    for module in pairs:
        name = f"{module}.weight"
        norms = summed[name].norm(dim=0 if by_column else 1, keepdim=True)
        lengths = torch.linspace(0.5, 2, norms.numel()).view_as(norms)
        tensors[f"lora_unet_{module.replace('.', '_')}.{ending}"] = lengths.view(shape)
        expected[name] = base[name] + strength * (lengths * summed[name] / norms - base[name])
    file = saved(tensors, tmp_path / "a.safetensors")
    torch.testing.assert_close(weights(case, f"lora={file}", f"lora_strength={strength}"), expected)


@pytest.mark.parametrize("value", [torch.nan, -torch.inf, 1e30])
@pytest.mark.parametrize("ending", ["lora_A.weight", "lora_B.weight", "diff_b", "dora_scale"])
def test_a_damaged_lora_and_its_tensor_are_named(case, base, style, tmp_path, ending, value):
    name = f"diffusion_model.blocks.2.ffn.0.{ending}"
    tensors = {name: torch.ones(96)} | named(factors(base, 1))
    tensors[name].view(-1)[-1] = value
    bad = saved(tensors, tmp_path / "bad.safetensors")
    with pytest.raises(InputError, match=rf"bad\.safetensors cannot be applied: its tensor {name} holds NaN"):
        weights(case, f"lora=[{style},{bad},{style}]")


def test_a_lora_is_blamed_for_an_overflow_and_not_for_damaged_weights(case, base, style, tmp_path):
    strong = saved(kohya(factors(base, 0), 1e5), tmp_path / "strong.safetensors")
    with pytest.raises(InputError, match=r"strong\.safetensors.*lora_down\.weight.* times 2\.5e\+07 .* overflow"):
        weights(case, f"lora={strong}", "lora_strength=1000")
    torch.save(base | {"head.head.weight": base["head.head.weight"] * torch.nan}, tmp_path / "nan.pt")
    merged = weights(case, f"model.weights={quoted(tmp_path / 'nan.pt')}", "model.lora=null", f"lora={style}")
    assert merged["head.head.weight"].isnan().all()


@pytest.mark.parametrize(
    ("alpha", "metadata", "message"),
    [
        (1e30, "{}", r"the alpha of blocks_0_self_attn_q is 1\.0"),
        (torch.nan, "{}", "the alpha of .* is nan"),
        (None, '{"lora_alpha": 1e30}', r"the alpha of .* is 1e\+30"),
        (None, '{"lora_alpha": 1' + "0" * 400 + "}", "the alpha of .* is 1000"),
        (None, '{"lora_alpha": "8"}', "the alpha of .* is 8"),
        (None, "[" * 100_000, "is nested more than 20 deep"),
        (None, '{"lora_alpha": ' + "[" * 500 + "]" * 500 + "}", "is nested more than 20 deep"),
        (None, '{"alpha_pattern": {"' + "(" * 5000 + '": 1}}', "its alpha_pattern, .*, cannot be read"),
        (None, "[]", "is JSON, but has no keys"),
    ],
    ids=range(9),
)
def test_absurd_settings_are_refused_with_the_header(case, base, tmp_path, alpha, metadata, message):
    tensors = named(factors(base, 0)) if alpha is None else kohya(factors(base, 0), alpha)
    file = saved(tensors, tmp_path / "a.safetensors", {"lora_adapter_metadata": metadata})
    with pytest.raises(InputError, match=rf"a\.safetensors.*{message}"):
        compose([*case.overrides, f"lora={file}"]).family.open_weights()


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({"blocks.0.self_attn.q.lokr_w1": (8, 8)}, "lokr_w1 is no part of a LoRA or a DoRA"),
        ({"blocks.0.self_attn.q.dora_scale": (32, 1)}, r"DoRA magnitudes \[32, 1\] do not fit"),
        ({"blocks.0.ffn.2.dora_scale": (64, 1)}, "lacks two factors"),
        ({"blocks.0.ffn.2.lora_A.weight": (4, 96)}, "lacks two factors of the same rank"),
        ({"blocks.0.ffn.2.lora_A.weight": (4, 96), "blocks.0.ffn.2.lora_B.weight": (64, 2)}, "the same rank"),
        ({"vace_blocks.0.ffn.2.diff_b": (64,)}, "has no vace_blocks.0.ffn.2.bias"),
        ({"blocks.9.ffn.2.diff_b": (64,)}, "made for another model"),
        ({"blocks.0.ffn.2.diff_b": (1,)}, "another size"),
        ({"blocks.0.self_attn.q.lora_A.other.weight": (4, 64)}, "several adapters"),
        ({"blocks.0.self_attn.q.alpha": (2,)}, r"alpha is F32 \[2\]"),
        ({"blocks.0.ffn.2.alpha": ()}, "lacks two factors"),
    ],
)
def test_a_tensor_that_cannot_be_applied_is_an_error(case, base, tmp_path, extra, message):
    tensors = named(factors(base, 0)) | {name: torch.ones(shape) for name, shape in extra.items()}
    with pytest.raises(InputError, match=rf"{message}.*Correct lora\."):
        weights(case, f"lora={saved(tensors, tmp_path / 'a.safetensors')}")
