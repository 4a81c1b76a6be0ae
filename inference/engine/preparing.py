"""How a loaded DiT is run: its attention back end, compiled or not, and where its layers stay."""

from typing import Any

import torch
from torch import nn

from inference.config.compose import instantiate
from inference.core.dit import LayeredDiT
from inference.core.settings import Settings
from inference.errors import require
from inference.kv.compressor import KVCompressor


def check_attention(settings: Settings, kv: KVCompressor, device: torch.device) -> None:
    """Refuse a back end that is missing or cannot serve these settings. Needs no weights."""
    attention = instantiate(settings.attention)
    require(
        getattr(attention, "takes_bias", True) or not kv.adds_bias,
        f"The kv method {type(kv).__name__} adds a bias to the logits, which {type(attention).__name__} cannot take. "
        "Use attention=auto, or another kv=.",
    )
    require(
        not getattr(attention, "needs_gpu_bf16", False)
        or (device.type == "cuda" and settings.model.dtype == "bfloat16"),
        f"attention=flash needs a GPU and bfloat16, not device={device} and model.dtype={settings.model.dtype}. "
        "Use attention=auto.",
    )


def weights_device(settings: Settings, device: torch.device) -> torch.device:
    """Where the DiT's weights are loaded."""
    return torch.device("cpu") if settings.offload else device


def compile_layers(dit: LayeredDiT, backend: Any = "inductor") -> None:
    """Weights are inputs of the graphs, so all layers share them; attention and the cache stay outside."""
    dit.batch_values = 0  # one run at a time, so that no shape depends on the number of runs
    for module in dit.fusable():
        module.compile(backend=backend)


def stream_layers(dit: LayeredDiT, device: torch.device) -> None:
    """Keep the layers in host memory, and fetch each while the one before it computes."""
    from diffusers.hooks import apply_group_offloading

    # With a stream, diffusers takes a group's parameters off the GPU again but leaves its buffers there.
    for module in dit.layers.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, nn.Parameter(buffer, requires_grad=False))
    # The sampler also uses `outer` outside `forward`, so the hooks get a stand-in and it stays on the GPU.
    outer = dit.outer.to(device)
    dit.add_module("outer", nn.Identity())
    apply_group_offloading(
        dit, device, num_blocks_per_group=1, use_stream=device.type == "cuda", low_cpu_mem_usage=True
    )
    dit.outer = outer


def prepare(dit: LayeredDiT, settings: Settings, device: torch.device) -> LayeredDiT:
    dit.attention = instantiate(settings.attention)
    if settings.compile:
        compile_layers(dit)
    if settings.offload:
        stream_layers(dit, device)
    return dit
