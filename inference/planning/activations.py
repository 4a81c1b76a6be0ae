"""The most that a step or a decoding holds at once. Each term stands for a tensor of the uncompiled code."""

import math

from inference.attention.dense import BLOCKED_FROM_TOKENS
from inference.families.magi.block import slabs
from inference.families.magi.dit import BATCH_VALUES
from inference.families.magi.shape import LATENT_CHANNELS, NULL_CAPTION_ROWS, SPACE_FACTOR, TIME_FACTOR
from inference.families.magi.tiling import PIECE_LATENTS, STRIDE_LATENTS, TILE_LATENTS
from inference.planning.job import Job
from inference.planning.weights import itemsize
from inference.planning.work import Work
from inference.quant.blocks import CPU_PRODUCT_VALUES, GPU_VALUES
from inference.quant.formats import format_for

FP32 = 4
LATENTS_PER_CHUNK = 4
"""A chunk in flight has its latent, its velocity, and what a reuse policy notes."""
PACKING_COPIES = 3
"""Of one chunk's K/V, for the fp32 forms that packing goes through."""
VAE_TOKEN_WIDTHS = 12
"""The ViT's peak for a token, in multiples of its width: q, k and v three times over, and the tokens."""


def head_share(job: Job) -> float:
    """The largest share of the KV heads that one rank holds."""
    heads = job.settings.model.shape.num_query_groups
    return math.ceil(heads / job.ranks) / heads


def layer_kv_bytes(job: Job) -> float:
    """One chunk's K/V in one layer, on one rank."""
    model = job.settings.model
    return 2 * model.shape.kv_width * itemsize(model.dtype) * job.settings.chunk_tokens * head_share(job)


def _quantised_scratch(job: Job, slab: int) -> int:
    scheme, shape = format_for(job.settings), job.settings.model.shape
    if scheme is None:
        return 0
    limit = GPU_VALUES if job.on_gpu else CPU_PRODUCT_VALUES
    if scheme.name == "int4":  # a slice of the weight, unpacked to bytes and then to floats
        return min(limit, shape.hidden_size * shape.ffn_hidden_size) * (1 + itemsize(job.settings.model.dtype))
    return min(limit, slab * shape.ffn_hidden_size) * 2 * FP32


def _attention_scratch(job: Job, work: Work) -> float:
    settings, shape = job.settings, job.settings.model.shape
    seen, bf16 = work.seen_chunks * layer_kv_bytes(job), settings.model.dtype == "bfloat16"
    automatic = settings.attention["_target_"].endswith(".auto")
    joins = job.on_gpu or not (automatic and bf16 and settings.chunk_tokens >= BLOCKED_FROM_TOKENS)
    ungroups = job.on_gpu and (job.kv.adds_bias or not bf16)
    copies = joins * (work.seen_chunks > 1) + ungroups * shape.num_attention_heads // shape.num_query_groups
    exchanged = 3 * layer_kv_bytes(job) * (1 + shape.query_width / (2 * shape.kv_width)) if job.ranks > 1 else 0
    unpacked = seen + PACKING_COPIES * layer_kv_bytes(job) if job.kv.bits and work.history_chunks else 0
    return seen * copies + exchanged + unpacked


def _layer_scratch(job: Job, work: Work, tokens: int) -> float:
    """What one batch of runs needs inside a layer, where it needs most."""
    shape, size = job.settings.model.shape, itemsize(job.settings.model.dtype)
    width, queries, mlp = shape.hidden_size, shape.query_width, shape.ffn_hidden_size
    runs = 1 if job.settings.compile else min(work.step_runs, max(1, BATCH_VALUES // (tokens * width)))
    whole, slab = runs * tokens, runs * slabs(tokens, width)[0].stop
    projected = (2 * (queries + shape.kv_width) + width) * size
    projecting = max(whole * projected + slab * 3 * queries * FP32, (slab < whole) * 2 * whole * projected)
    attending = whole * (projected + 2 * queries * size) + _attention_scratch(job, work)
    activating = (shape.fc1_width + mlp * (1 + shape.gated_linear_unit) + width) * size
    updating = (whole * 2 * queries + (whole - slab) * width) * size + _quantised_scratch(job, slab)
    return max(projecting, attending, updating + slab * max(activating, 2 * width * (size + FP32)))


def step_bytes(job: Job, work: Work) -> int:
    """The tokens of all a step's runs, one layer's K/V of them, and one batch's temporaries."""
    shape, tokens = job.settings.model.shape, math.ceil(job.settings.chunk_tokens / job.ranks)
    streams = work.step_runs * tokens * shape.hidden_size * itemsize(job.settings.model.dtype)
    return int(streams + work.shared_runs * layer_kv_bytes(job) + _layer_scratch(job, work, tokens))


def table_bytes(job: Job) -> int:
    """What stays between steps for the chunks in flight: latents, rotary tables and the captions' K/V."""
    model, shape = job.settings.model, job.settings.model.shape
    chunks = min(job.chunks, model.sampler.window_size + 1)
    per_token = 2 * shape.kv_channels + LATENTS_PER_CHUNK * LATENT_CHANNELS * shape.patch_size**2
    rows = (chunks if "PAD_DURATION" in model.flags else 1) * job.caption_rows + NULL_CAPTION_ROWS
    per_row = (2 * shape.kv_width * shape.num_layers + shape.hidden_size) * itemsize(model.dtype)
    return chunks * job.settings.chunk_tokens * per_token * FP32 + rows * (per_row + shape.caption_channels * FP32)


def decoding_bytes(job: Job) -> int:
    """A batch of tiles in the ViT, or a piece's tiles being blended, whichever is more."""
    if job.vae is None:
        return 0
    settings, vae = job.settings, job.settings.model.vae
    rows, columns = (
        [min(TILE_LATENTS, side - start) for start in range(0, side, STRIDE_LATENTS)]
        for side in (settings.height // SPACE_FACTOR, settings.width // SPACE_FACTOR)
    )
    frames = min(PIECE_LATENTS, settings.model.sampler.chunk_width)
    piece = frames * TIME_FACTOR * settings.height * settings.width * 3 * FP32
    tiles = piece * sum(rows) * sum(columns) * SPACE_FACTOR**2 / (settings.height * settings.width)
    batch = min(vae["tile_batch"], rows.count(rows[0]) * columns.count(columns[0]))
    network = batch * frames * rows[0] * columns[0] * job.vae.embed_dim * VAE_TOKEN_WIDTHS * itemsize(vae["dtype"])
    return int(1.25 * piece + max(tiles + network, 2 * tiles + 2 * piece))
