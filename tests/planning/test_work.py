from dataclasses import replace

import pytest
import torch

from inference.planning.memory import estimate_memory
from inference.planning.work import count_work


def planned_and_measured(nano, *overrides, prefix=0, frames=40, steps=4):
    pipe = nano.variant("height=32", "width=32", "model.trained_size=32", *overrides)
    generation = pipe.stream(
        prompt_embeds=torch.ones(1, 5, 64),
        prefix_latents=torch.zeros(1, 16, prefix, 4, 4) if prefix else None,
        num_frames=frames,
        num_inference_steps=steps,
    )
    for _ in generation.latents():
        pass
    return generation.job, count_work(generation.job), generation.stats


@pytest.mark.parametrize(
    ("overrides", "call"),
    [
        ((), {"frames": 8}),
        ((), {"frames": 144}),  # long enough for one stage to stand for several
        (("kv=full",), {"frames": 96, "prefix": 5}),
        (("model=nano_base",), {"frames": 120, "prefix": 1}),
        (("model=nano_base", "kv=full"), {"frames": 80}),
        (("model.sampler.clean_chunk_kvrange=3",), {"prefix": 12}),
        (("model.sampler.window_size=1", "model.flags=[]"), {"frames": 88}),
        (("kv=window", "kv.budget=20tokens", "kv.bits=4"), {"frames": 96}),
        (("kv=importance", "kv.budget=1.7", "kv.cut=on_entry", "kv.strategy=frame"), {"frames": 96, "prefix": 2}),
        (("preset=fast",), {"frames": 24, "steps": 16}),
        (("preset=turbo", "attention.tile=2"), {"frames": 96, "steps": 8}),
        (("model=nano_base", "reuse=forecast", "reuse.plan=[2,1,2,1]"), {"steps": 8}),
    ],
)
def test_counts_equal_the_measured_ones(nano, overrides, call):
    job, work, stats = planned_and_measured(nano, *overrides, **call)
    memory = estimate_memory(job, work)
    assert work.runs_exact
    assert (work.chunk_runs, work.flops) == (stats["chunk_runs"], stats["flops"])
    assert (memory.history, memory.in_flight) == (stats["kv_bytes_peak"], stats["kv_bytes_in_flight_peak"])


@pytest.mark.filterwarnings("ignore:.*starved")
@pytest.mark.parametrize("policy", ["flowcache", "motioncache"])
def test_a_policy_that_reads_the_latents_gets_an_upper_bound(nano, policy):
    skipping = (f"reuse={policy}", "reuse.warmup_steps=1", "reuse.threshold=0.3")
    job, work, stats = planned_and_measured(nano, *skipping, steps=8)
    assert not work.runs_exact
    assert stats["chunk_runs"] < work.chunk_runs == 5 * 8
    assert stats["flops"] < work.flops
    assert stats["kv_bytes_in_flight_peak"] == estimate_memory(job, work).in_flight


def test_the_benchmark_is_about_150_pflop_and_half_of_it_attention(job):
    work = count_work(job("model=magi_4.5b_base"))
    assert work.flops == pytest.approx(150e15, rel=0.1)
    assert work.attention_flops / work.flops == pytest.approx(0.5, abs=0.1)


def test_the_longest_video_is_counted_without_walking_it(job):
    short = job("model=magi_4.5b_distill", "num_frames=480")
    per_chunk = count_work(replace(short, chunks=21)).chunk_runs - count_work(short).chunk_runs
    assert per_chunk == 64 + 16 + 1  # its steps, its alone runs and its clean run
    longest = count_work(replace(short, chunks=400_020))
    assert longest.chunk_runs == count_work(short).chunk_runs + 400_000 * per_chunk
    assert longest.history_chunks == 1


def test_turbo_takes_twelve_times_fewer_flops_on_the_real_model(job):
    exact, turbo = (
        count_work(job("model=magi_4.5b_distill", "alone_run=false", f"preset={p}")) for p in ("none", "turbo")
    )
    assert exact.flops / turbo.flops >= 12
