"""The most that a step holds at once."""

import math
from functools import partial

from inference.attention.dense import BLOCKED_FROM_TOKENS
from inference.config.compose import target_of
from inference.core.cost import FP32
from inference.planning.job import Job
from inference.planning.work import Work
from inference.quant.blocks import CPU_PRODUCT_VALUES, GPU_VALUES
from inference.quant.formats import format_for

PACKING_COPIES = 3
"""Of one chunk's K/V, for the fp32 forms that packing goes through."""


def head_share(job: Job) -> float:
    """The largest share of the KV heads that one rank holds."""
    heads = job.settings.geometry.kv_heads
    return math.ceil(heads / job.ranks) / heads


def layer_kv_bytes(job: Job) -> float:
    """One chunk's K/V in one layer, on one rank."""
    g = job.settings.geometry
    return 2 * g.kv_heads * g.head_size * g.itemsize * g.chunk_tokens * head_share(job)


def _quantised_scratch(job: Job, slab: int) -> int:
    scheme, g = format_for(job.settings), job.settings.geometry
    if scheme is None:
        return 0
    limit = GPU_VALUES if job.on_gpu else CPU_PRODUCT_VALUES
    if scheme.name == "int4":  # a slice of the weight, unpacked to bytes and then to floats
        return min(limit, g.width * g.mlp_width) * (1 + g.itemsize)
    return min(limit, slab * g.mlp_width) * 2 * FP32


def _attention_scratch(job: Job, work: Work) -> float:
    g = job.settings.geometry
    seen, bf16, group = work.seen_chunks * layer_kv_bytes(job), g.dtype == "bfloat16", g.heads // g.kv_heads
    in_place = getattr(target_of(job.settings.attention), "reads_in_place", False)
    joins = job.on_gpu or not (in_place and bf16 and g.chunk_tokens >= BLOCKED_FROM_TOKENS)
    ungroups = job.on_gpu and group > 1 and (job.kv.adds_bias or not bf16)
    copies = joins * (work.seen_chunks > 1) + ungroups * group
    sparse = job.counting_attention
    own = sparse.scratch_bytes(g, seen, job.on_gpu) if hasattr(sparse, "scratch_bytes") else 0
    exchanged = 3 * layer_kv_bytes(job) * (1 + group / 2) if job.ranks > 1 else 0
    opens = (job.kv.bits or job.kv.mixes_heads) and work.history_chunks
    unpacked = seen + PACKING_COPIES * layer_kv_bytes(job) if opens else 0
    return max(seen * copies, own) + exchanged + unpacked


def step_bytes(job: Job, work: Work) -> int:
    """The tokens of all a step's runs, one layer's K/V of them, and one batch's temporaries."""
    g = job.settings.geometry
    streams = (work.step_runs + 3 * work.residual_runs) * math.ceil(g.chunk_tokens / job.ranks) * g.width * g.itemsize
    scratch = job.settings.family.cost.layer_bytes(
        math.ceil(work.run_frames * g.frame_tokens / job.ranks),
        math.ceil(work.step_runs),
        _attention_scratch(job, work),
        partial(_quantised_scratch, job),
    )
    return int(streams + work.shared_runs * layer_kv_bytes(job) + scratch)
