"""One run of a chunk through the DiT, in ONNX's operators. docs/export.md describes the inputs and outputs.

It is written out, not traced: `torch.onnx.export` takes seconds a layer with dynamic sizes, and holds all the
weights at once. The parity cases tie it to the same numbers as the DiT.
"""

import math

import torch
from onnx import TensorProto
from torch import Tensor, nn

from inference.export.builder import Builder, Operand
from inference.export.folder import kv_names, query_name
from inference.families.magi.block import INTERLEAVED_BLOCKS, Block, Norm, Update
from inference.families.magi.dit import FREQUENCIES, StemAndHead
from inference.families.magi.shape import LATENT_CHANNELS

LATENT_SIZES = (LATENT_CHANNELS, "frames", "rows", "columns")


def embedding(outer: StemAndHead) -> Tensor:
    """Return `StemAndHead.embed_patches` as one matrix, [patch values, D]."""
    return outer.embed_patches(torch.eye(LATENT_CHANNELS * outer.shape.patch_size**2))


class ChunkRun:
    """The graph of one run. It starts with the inputs: call `add_layer` for each layer in turn, and then `finish`."""

    def __init__(self, op: Builder, outer: StemAndHead, distill: bool) -> None:
        self.op, self.outer, self.shape = op, outer, outer.shape
        self.tensors = {"embedding": embedding(outer)}
        """The tensors that the sampler needs beside the graph."""
        latent = op.input("latent", LATENT_SIZES)
        self.tokens = op.input("tokens", ["tokens"], TensorProto.INT64)
        frames = op("Transpose", latent, perm=[1, 0, 2, 3])
        self.grid = op("Transpose", op("SpaceToDepth", frames, blocksize=self.shape.patch_size), perm=[0, 2, 3, 1])
        self.patches = op("Flatten", self.grid, axis=3)
        self.x = op("MatMul", op("Gather", self.patches, self.tokens), embedding(outer))
        angles = self._angles(op.input("first_frame", [], TensorProto.INT64))
        self.cos, self.sin = op("Cos", angles), op("Sin", angles)
        self.condition = self._silu(self._condition(["time", "delta"] if distill else ["time"]))
        caption = op.input("caption", ["caption_rows", self.shape.caption_channels])
        self.caption = self._silu(self._linear(outer.caption, caption))
        mask = op("Cast", op.input("mask", ["past + tokens"], TensorProto.INT64), to=TensorProto.BOOL)
        self.visible = op("Expand", mask, op("Concat", op("Shape", self.tokens), [1], axis=0))

    def _linear(self, linear: nn.Module, x: str) -> str:
        assert isinstance(linear, nn.Linear)
        return self.op("Gemm", x, linear.weight, *([] if linear.bias is None else [linear.bias]), transB=1)

    def _norm(self, norm: nn.LayerNorm, x: str) -> str:
        weight = norm.weight + 1 if isinstance(norm, Norm) and norm.less_one else norm.weight
        return self.op("LayerNormalization", x, weight, norm.bias, epsilon=norm.eps)

    def _silu(self, x: str) -> str:
        return self.op("Mul", x, self.op("Sigmoid", x))

    def _float(self, x: str) -> str:
        return self.op("Cast", x, to=TensorProto.FLOAT)

    def _angles(self, first_frame: str) -> str:
        """Return the rotary angles [1, tokens, 3 x bands], as in `rotary_table`."""
        op = self.op
        rows, columns = (op("Shape", self.grid, start=axis, end=axis + 1) for axis in (1, 2))
        per_frame = op("Mul", rows, columns)
        scale = op("Sqrt", op("Div", self._float(per_frame), 256.0))

        def coordinate(index: str, count: str) -> str:
            last = op("Sub", self._float(count), 1.0)
            centred = op("Sub", self._float(op("Mod", index, count)), op("Div", last, 2.0))
            return op("Mul", op("Div", centred, last), op("Sub", op("Div", self._float(count), scale), 1.0))

        places = (
            self._float(op("Add", first_frame, op("Div", self.tokens, per_frame))),
            coordinate(op("Div", self.tokens, columns), rows),
            coordinate(self.tokens, columns),
        )
        return op("Concat", *(op("Mul", op("Unsqueeze", place, [0, 2]), self.outer.bands) for place in places), axis=2)

    def _condition(self, times: list[str]) -> str:
        op, outer = self.op, self.outer
        frequencies = torch.exp(-math.log(10000) * torch.arange(FREQUENCIES) / FREQUENCIES)
        column = op("Concat", *(op("Unsqueeze", op.input(name, []), [0, 1]) for name in times), axis=0)
        angles = op("Mul", op("Mul", column, frequencies), 1000.0)
        waves = op("Concat", op("Cos", angles), op("Sin", angles), axis=1)
        embedded = self._linear(outer.time[2], self._silu(self._linear(outer.time[0], waves)))
        flag = op("Where", op.input("text_flag", [], TensorProto.BOOL), *outer.flag(outer.null_rows[-2:]))
        return op("Add", op("ReduceSum", embedded, [0]), flag)

    def _heads(self, x: str, count: int) -> str:
        """Turn [tokens, count x size] into [1, count, tokens, size]."""
        op = self.op
        return op("Transpose", op("Unsqueeze", op("Reshape", x, [0, count, -1]), [0]), perm=[0, 2, 1, 3])

    def _rotated(self, norm: Norm, x: str) -> str:
        channels = 6 * len(self.outer.bands)
        return self.op("RotaryEmbedding", self._norm(norm, x), self.cos, self.sin, rotary_embedding_dim=channels)

    def _attend(self, *operands: Operand) -> str:
        """Return the attention's result as [tokens, interleaved blocks, the block's share of all heads]."""
        op = self.op
        by_token = op("Transpose", op("Attention", *operands), perm=[2, 0, 1, 3])
        return op("Reshape", by_token, [0, INTERLEAVED_BLOCKS, -1])

    def _update(self, update: Update, attended: str) -> str:
        op = self.op
        gates = op.several("Split", 2, op("Tanh", self._linear(update.gates, self.condition)), axis=1, num_outputs=2)
        gated = op("Mul", self._linear(update.proj, attended), gates[0])
        x = op("Add", self.x, self._norm(update.attention_post_norm, gated))
        wide = self._linear(update.fc1, self._norm(update.mlp_norm, x))
        if self.shape.gated_linear_unit:
            gate, value = op.several("Split", 2, wide, axis=1, num_outputs=2)
            wide = op("Mul", self._silu(gate), value)
        else:
            wide = op("Gelu", wide)
        return op("Add", x, self._norm(update.mlp_post_norm, op("Mul", self._linear(update.fc2, wide), gates[1])))

    def add_layer(self, block: Block) -> None:
        op, attention, project = self.op, block.attention, block.attention.project
        heads, kv_heads, size = self.shape.num_attention_heads, self.shape.num_query_groups, self.shape.kv_channels
        projected = self._heads(self._linear(project.qkv, self._norm(project.norm, self.x)), 2 * (heads + kv_heads))
        q, qx, k, v = op.several("Split", 4, projected, [heads, heads, kv_heads, kv_heads], axis=1)
        q, k = self._rotated(project.q_norm, q), self._rotated(project.k_norm, k)
        seen = []
        for past, present, own in zip(
            kv_names("past", block.layer), kv_names("present", block.layer), (k, v), strict=True
        ):
            seen.append(op("Concat", op.input(past, [1, kv_heads, "past", size]), own, axis=2))
            op.output(present, [1, kv_heads, "tokens", size], own)
        op.output(query_name(block.layer), [1, heads, "tokens", size], q)

        text = self._heads(self._linear(attention.caption_kv, self.caption), kv_heads)
        kx, vx = op.several("Split", 2, text, axis=3, num_outputs=2)
        cross = self._attend(self._norm(project.qx_norm, qx), self._norm(attention.kx_norm, kx), vx)
        attended = op("Flatten", op("Concat", self._attend(q, *seen, self.visible), cross, axis=2))
        self.x = self._update(block.update, attended)

    def finish(self) -> None:
        op, outer, shape = self.op, self.outer, self.shape
        weight = outer.final.weight.unflatten(0, (-1, shape.channels))[:, :LATENT_CHANNELS].flatten(0, 1)
        own = op("Gemm", self._norm(outer.final_norm, self.x), weight / shape.x_rescale_factor, transB=1)
        zeros = op("ConstantOfShape", op("Shape", self.patches))
        patches = op("ScatterND", zeros, op("Unsqueeze", self.tokens, [1]), own)
        grid = op("Transpose", op("Reshape", patches, op("Shape", self.grid)), perm=[0, 3, 1, 2])
        frames = op("DepthToSpace", grid, blocksize=shape.patch_size)
        op.output("velocity", LATENT_SIZES, op("Transpose", frames, perm=[1, 0, 2, 3]))
