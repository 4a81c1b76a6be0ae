"""Lengths, sessions, methods, plans and refusals under SkyReels-V2's sampler."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import inference
from inference.config.compose import compose, quoted
from inference.errors import InputError, MagiflowWarning
from inference.families.skyreels.solver import noise_levels, pipeline_step
from inference.job import job_for
from inference.planning.memory import estimate_memory
from inference.planning.work import count_work

NOISED = "model.sampler.addnoise_condition=20"
FLOWCACHES_SETTING = ("model=skyreels_1.3b", "num_frames=177", "num_inference_steps=50", NOISED)


@pytest.fixture(scope="module")
def exact(sky):
    return sky.run()


@pytest.mark.slow
def test_any_length_is_the_start_of_a_longer_video(sky):
    pipe = sky.pipeline("num_inference_steps=2")
    longer, shorter = pipe("a red circle", num_frames=27).frames, list(pipe.stream("a red circle", num_frames=10))
    assert len(longer) == 27
    assert [len(frames) for frames in shorter] == [5, 5]
    assert np.abs(np.concatenate(shorter).astype(int) - longer[:10]).max() <= 1
    assert len(pipe("a red circle", video=longer, num_frames=3).frames) == 3


@pytest.mark.slow
def test_the_default_negative_prompt_is_the_encoded_empty_one(sky):
    pipe = sky.pipeline("num_frames=5")
    (empty,) = pipe.text_encoder.encode([""], 512)
    default = pipe("a red circle", output_type="latent").latents
    assert torch.equal(pipe("a red circle", negative_prompt_embeds=empty[None], output_type="latent").latents, default)
    assert not torch.equal(pipe("a red circle", negative_prompt="blue", output_type="latent").latents, default)
    with pytest.warns(MagiflowWarning, match="no effect without guidance"):
        pipe.check("a red circle", negative_prompt="blue", guidance_scale=1)


def test_memory_does_not_grow_with_the_length(sky, exact):
    pipe = sky.pipeline("num_inference_steps=2")
    with pipe.session(**sky.embeds) as live:
        latents = live.latents()
        for _ in range(9):
            next(latents)
        assert live.stats["kv_bytes_peak"] == exact.stats["kv_bytes_peak"] == 2 * live.job.storage.history_bytes(2)
        assert len(live.sampler.diffusion.state()["finished"]) == 3


@pytest.mark.parametrize(
    "overrides", [(), (NOISED,), (NOISED, "reuse=flowcache", "reuse.warmup_steps=1", "kv=novelty")]
)
def test_a_resumed_run_is_the_same(sky, tmp_path, overrides):
    pipe = sky.pipeline("save_every_seconds=0", *overrides)
    stopped = pipe.stream(**sky.embeds, resume=tmp_path / "state")
    latents = stopped.latents()
    for _ in range(4):
        next(latents)
    resumed = pipe.stream(**sky.embeds, resume=tmp_path / "state")
    assert resumed.sampler.step == stopped.sampler.step
    assert torch.equal(torch.cat(list(resumed.latents()), dim=1), pipe(**sky.embeds, output_type="latent").latents[0])


def test_a_live_prompt_is_a_timed_prompt_and_a_fork_is_untouched(sky):
    pipe, second = sky.pipeline(NOISED), -sky.embeds["prompt_embeds"]
    with pipe.session(**sky.embeds, num_frames=37) as live:
        first = next(live.latents())
        fork = live.fork()
        at = live.set_prompt(prompt_embeds=second)
        steered, kept = (torch.cat([first, *session.latents()], dim=1) for session in (live, fork))
    timed = sky.run(NOISED, prompt_embeds=[(0, sky.embeds["prompt_embeds"]), (at, second)])
    assert torch.equal(steered, timed.latents[0])
    assert torch.equal(kept, sky.run(NOISED).latents[0])
    assert not torch.equal(steered, kept)


@pytest.mark.parametrize(
    "overrides",
    [
        "num_frames=77",
        f"num_frames=61 {NOISED}",
        "guidance_scale=1 model.sampler.ar_step=9 kv=window",
        f"{NOISED} preset=fast",
        "reuse=forecast reuse.plan=[2,2,1] reuse.guidance_every=2",
        "reuse=forecast reuse.plan=[1,2,2] +reuse.clean_runs=false attention=sparse",
    ],
)
def test_plan_counts_what_is_done(sky, overrides):
    pipe = sky.pipeline(*overrides.split())
    stats, job = pipe(**sky.embeds, output_type="latent").stats, pipe.check(**sky.embeds)
    work = count_work(job)
    assert (work.chunk_runs, work.flops) == (stats["chunk_runs"], stats["flops"])
    assert estimate_memory(job, work).history == stats["kv_bytes_peak"]


@pytest.mark.parametrize(
    "overrides",
    [
        "reuse=forecast reuse.plan=[2,2,2]",
        "reuse=flowcache reuse.threshold=0 reuse.warmup_steps=1 reuse.clean_runs=true",
        "reuse=first_block reuse.threshold=0",
        "kv=importance kv.budget=2",
        "kv.offload=true offload=true",
        "kv=window kv.budget=2 kv.positions=slot",
        "kv=archive kv.budget=2",
        "attention=sparse attention.keep=1",
    ],
)
def test_a_method_that_drops_nothing_is_exact(sky, exact, relative_error, overrides):
    assert relative_error(sky.run(*overrides.split()).latents, exact.latents) < 1e-5


@pytest.mark.parametrize(
    "overrides",
    [
        "preset=balanced",
        "preset=turbo",
        "preset=flowcache reuse.threshold=0.05 reuse.warmup_steps=1",
        "reuse=motioncache reuse.threshold=0.05 reuse.warmup_steps=1 reuse.tokens_from_step=1",
        "kv=window kv.sinks=0.5",
        "kv=merge kv.bits=8 kv.allocation=heads",
    ],
)
def test_a_lossy_method_saves_work_and_stays_near(sky, exact, relative_error, overrides):
    lossy = sky.run(*overrides.split())
    assert lossy.stats["flops"] < exact.stats["flops"]
    assert 0 < relative_error(lossy.latents, exact.latents) < 0.35
    assert not lossy.stats["starved_chunks"]


def test_the_solver_steps_with_the_velocity_that_flowcache_repeats(sky, relative_error):
    noise = torch.randn(1, 16, 2, 4, 6, generator=torch.Generator().manual_seed(0))
    velocity = noise - sky.run("num_inference_steps=1", num_frames=5, latents=noise).latents
    levels, predictions, expected = noise_levels(5, 8), [], noise
    for step in range(5):
        predictions = [*predictions[-2:], expected - levels[step] * velocity]
        expected = pipeline_step(levels, step, expected, predictions)
    flowcache = ("reuse=flowcache", "reuse.threshold=99", "reuse.warmup_steps=1")
    first_block = sky.run(*flowcache, num_frames=13, latents=noise.repeat(1, 1, 2, 1, 1)).latents[:, :, :2]
    assert relative_error(first_block, expected) < 1e-4


@pytest.mark.slow
def test_quantised_weights_and_a_lora(sky, exact, relative_error, tmp_path):
    quantised = sky.run("quant=int8", "quant.prompts=[]", "quant.steps=2", "quant.size=32")
    assert 0 < relative_error(quantised.latents, exact.latents) < 0.1
    generator, name = torch.Generator().manual_seed(0), "transformer.blocks.0.attn1.to_v"
    factors = {"lora_A": (2, 32), "lora_B": (32, 2)}
    tensors = {f"{name}.{part}.weight": torch.randn(size, generator=generator) / 4 for part, size in factors.items()}
    save_file(tensors, tmp_path / "lora.safetensors")
    lora = f"lora={quoted(tmp_path / 'lora.safetensors')}"
    assert relative_error(sky.run(lora).latents, exact.latents) > 0.01
    assert relative_error(sky.run(lora, "lora_strength=0").latents, exact.latents) < 1e-6


def test_the_usual_call_at_real_size():
    job = job_for(compose(["model=skyreels_1.3b"]))
    work = count_work(job)
    assert work.chunk_runs == 308
    assert work.flops == pytest.approx(26e15, rel=0.01)
    assert estimate_memory(job, work).history == pytest.approx(15e9, rel=0.01)
    assert count_work(job_for(compose([*FLOWCACHES_SETTING, "preset=balanced"]))).flops < 28e15


def test_the_14b_is_found_in_its_diffusers_repository():
    (weights,) = compose(["model=skyreels_14b"]).family.remote_weights()
    assert weights.location == "hf://Skywork/SkyReels-V2-DF-14B-540P-Diffusers/transformer"
    assert weights.size / 4 == pytest.approx(14.3e9, rel=0.01)


@pytest.mark.parametrize(
    ("override", "arguments", "message"),
    [
        ("model.sampler.overlap_history=21", {}, "Use 17 or 37"),
        ("model.sampler.base_num_frames=100", {}, "Use 97 or 117"),
        ("model.sampler.overlap_history=97", {}, "leaves no new frames"),
        ("model.sampler.block_frames=3", {"num_frames": 200}, "base_num_frames=97 .* Use 93 or 105"),
        ("model.sampler.block_frames=3", {"video": np.zeros((17, 32, 32, 3), np.uint8)}, "not whole blocks"),
        ("model.sampler.addnoise_condition=-1", {}, "from 0 to 999"),
        ("model.sampler.shift=0", {}, "such as 8"),
        ("seed=0", {"video": np.zeros((9, 32, 32, 3), np.uint8)}, "Give a longer clip"),
        ("seed=0", {"prefix_latents": torch.zeros(1, 16, 7, 4, 4)}, "a multiple of 5"),
        ("seed=0", {"renoise": torch.zeros(1)}, "needs model.sampler.addnoise_condition"),
        (NOISED, {"renoise": torch.zeros(1)}, r"give \[50, 1, 16, 5, 4, 4\]"),
    ],
)
def test_refusals_come_before_any_download(override, arguments, message):
    with pytest.raises(InputError, match=message):
        inference.load("model=skyreels_1.3b", "size=32x32", "device=cpu", override)("a red circle", **arguments)


@pytest.mark.filterwarnings("ignore:.*will run on the CPU")
@pytest.mark.parametrize(("segment", "frames"), [(97, 21), (9, 9)])
def test_one_segment_of_other_blocks_does_not_need_the_default_lengths_to_fit(sky, segment, frames):
    def latents(segment, overlap):
        keys = ("block_frames=3", f"base_num_frames={segment}", f"overlap_history={overlap}")
        return sky.run(*(f"model.sampler.{key}" for key in keys), num_frames=frames).latents

    assert torch.equal(latents(segment, 17), latents(33, 9))
    assert inference.load("model=skyreels_1.3b", "model.sampler.block_frames=3", "check_memory=false").check("a fox")


def test_plan_holds_a_negative_caption_only_under_guidance(sky):
    guided, plain = (sky.pipeline(f"guidance_scale={scale}").settings.family.cost for scale in (6, 1))
    assert (guided.captions_held(3, 64), plain.captions_held(3, 64)) == (1024, 512)
