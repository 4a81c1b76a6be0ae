"""The tensors of a DiT checkpoint in the release's layout, and where each goes in `MagiDiT`."""

from collections.abc import Iterator
from itertools import groupby

import torch

from inference.core.layout import LinearFormat, LinearSpec, TensorSpec
from inference.families.magi.shape import DitShape

LAYERS = "videodit_blocks.layers"


def linears(shape: DitShape) -> Iterator[LinearSpec]:
    width, queries, kv = shape.hidden_size, shape.query_width, shape.kv_width
    for layer in range(shape.num_layers):
        for name, outputs, inputs, module, follows_norm in (
            ("self_attention.linear_qkv.q", queries, width, "attention.project.qkv", True),
            ("self_attention.linear_qkv.qx", queries, width, "attention.project.qkv", True),
            ("self_attention.linear_qkv.k", kv, width, "attention.project.qkv", True),
            ("self_attention.linear_qkv.v", kv, width, "attention.project.qkv", True),
            ("self_attention.linear_proj", width, 2 * queries, "update.proj", False),
            ("mlp.linear_fc1", shape.fc1_width, width, "update.fc1", True),
            ("mlp.linear_fc2", width, shape.ffn_hidden_size, "update.fc2", False),
        ):
            yield LinearSpec(
                f"{LAYERS}.{layer}.{name}", layer, outputs, inputs, f"layers.{layer}.{module}", follows_norm
            )


def fused_linears(shape: DitShape) -> Iterator[list[LinearSpec]]:
    """The linears of each of `MagiDiT`'s large modules."""
    return (list(group) for _, group in groupby(linears(shape), lambda linear: linear.module))


def _affine(name: str, module: str, shape: tuple[int, ...], dtype: torch.dtype) -> Iterator[TensorSpec]:
    yield TensorSpec(f"{name}.weight", shape, dtype, f"{module}.weight")
    yield TensorSpec(f"{name}.bias", shape[:1], dtype, f"{module}.bias")


def _ends(shape: DitShape) -> Iterator[TensorSpec]:
    width, condition, text, side = (
        shape.hidden_size,
        shape.condition_width,
        shape.caption_channels,
        shape.patch_size,
    )
    for name, size, parameter in (
        ("x_embedder.weight", (width, shape.channels, 1, side, side), "patch.weight"),
        ("y_embedder.null_caption_embedding", (shape.caption_max_length, text), "null_rows"),
        ("rope.bands", (shape.kv_channels // 8,), "bands"),
        ("final_linear.linear.weight", (side * side * shape.channels, width), "final.weight"),
    ):
        yield TensorSpec(name, size, torch.float32, f"ends.{parameter}")
    for name, weight, module in (
        ("t_embedder.mlp.0", (condition, 256), "time.0"),
        ("t_embedder.mlp.2", (condition, condition), "time.2"),
        ("y_embedder.y_proj_xattn.0", (width, text), "caption"),
        ("y_embedder.y_proj_adaln.0", (condition, text), "flag"),
        ("videodit_blocks.final_layernorm", (width,), "final_norm"),
    ):
        yield from _affine(name, f"ends.{module}", weight, torch.float32)


def _layer(shape: DitShape, layer: int, dtype: torch.dtype) -> Iterator[TensorSpec]:
    width, head, fp32 = (shape.hidden_size,), (shape.kv_channels,), torch.float32
    yield TensorSpec(
        f"{LAYERS}.{layer}.self_attention.linear_kv_xattn.weight",
        (2 * shape.kv_width, shape.hidden_size),
        dtype,
        f"layers.{layer}.attention.caption_kv.weight",
    )
    for name, weight, working, module in (
        ("ada_modulate_layer.proj.0", (2 * shape.hidden_size, shape.condition_width), dtype, "update.gates"),
        ("self_attention.linear_qkv.layer_norm", width, dtype, "attention.project.norm"),
        ("self_attention.q_layernorm", head, fp32, "attention.project.q_norm"),
        ("self_attention.k_layernorm", head, fp32, "attention.project.k_norm"),
        ("self_attention.q_layernorm_xattn", head, dtype, "attention.project.qx_norm"),
        ("self_attention.k_layernorm_xattn", head, dtype, "attention.kx_norm"),
        ("self_attn_post_norm", width, fp32, "update.attention_post_norm"),
        ("mlp.layer_norm", width, dtype, "update.mlp_norm"),
        ("mlp_post_norm", width, fp32, "update.mlp_post_norm"),
    ):
        yield from _affine(f"{LAYERS}.{layer}.{name}", f"layers.{layer}.{module}", weight, working)


def expected_tensors(shape: DitShape, dtype: torch.dtype, quantised: LinearFormat | None = None) -> list[TensorSpec]:
    specs = list(_ends(shape))
    for layer in range(shape.num_layers):
        specs += _layer(shape, layer, dtype)
    for linear in linears(shape):
        packed = quantised is not None and quantised.covers(linear, shape)
        plain = {"weight": ((linear.outputs, linear.inputs), dtype)}
        tensors = quantised.tensors(linear) if quantised and packed else plain
        specs += [TensorSpec(f"{linear.name}.{part}", *described) for part, described in tensors.items()]
    return specs
