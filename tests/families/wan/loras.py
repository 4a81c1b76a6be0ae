"""Small LoRAs for LongLive's parity checkpoint, and the same weights merged by hand."""

import pytest
import torch
from safetensors.torch import save_file

from inference.checkpoint import entries
from inference.config.compose import compose, quoted

MODULES = {
    "blocks.0.self_attn.q": "blocks.0.attn1.to_q",
    "blocks.1.cross_attn.k": "blocks.1.attn2.to_k",
    "blocks.1.cross_attn.o": "blocks.1.attn2.to_out.0",
    "blocks.2.ffn.0": "blocks.2.ffn.net.0.proj",
    "head.head": "proj_out",
}
"""Wan's names, and diffusers'."""
RANK = 4


@pytest.fixture(scope="module")
def case(wan_case):
    return wan_case("longlive_sinks")


@pytest.fixture(scope="module")
def base(case):
    """LongLive's weights, with its own LoRA merged."""
    return weights(case)


@pytest.fixture(autouse=True)
def small_slabs(monkeypatch):
    monkeypatch.setattr(entries, "SLAB_VALUES", 2500)


def weights(case, *overrides):
    source = compose([*case.overrides, *overrides]).family.open_weights()
    return {name: source.read(name, torch.float32) for name in source.stored}


def factors(base, seed):
    generator = torch.Generator().manual_seed(seed)
    shapes = {module: base[f"{module}.weight"].shape for module in MODULES}
    return {
        module: (torch.randn(RANK, inputs, generator=generator) / 8, torch.randn(rows, RANK, generator=generator) / 8)
        for module, (rows, inputs) in shapes.items()
    }


def by_hand(base, pairs, scale):
    return base | {f"{name}.weight": base[f"{name}.weight"] + scale * up @ down for name, (down, up) in pairs.items()}


def named(pairs, spell=lambda module: f"diffusion_model.{module}", endings=("lora_A", "lora_B")):
    return {
        f"{spell(module)}.{ending}.weight": factor
        for module, pair in pairs.items()
        for ending, factor in zip(endings, pair, strict=True)
    }


def kohya(pairs, alpha):
    def spell(module):
        return f"lora_unet_{module.replace('.', '_')}"

    return named(pairs, spell, ("lora_down", "lora_up")) | {
        f"{spell(name)}.alpha": torch.tensor(alpha) for name in pairs
    }


def saved(tensors, file, metadata=None):
    save_file(tensors, file, metadata)
    return quoted(file)


@pytest.fixture
def style(base, tmp_path):
    return saved(named(factors(base, 0)), tmp_path / "style.safetensors")
