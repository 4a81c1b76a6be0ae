"""What every reuse policy must do."""

from dataclasses import dataclass

import pytest
import torch

from inference import InputError, MagiflowWarning
from inference.reuse.policy import ReusePolicy

pytestmark = pytest.mark.filterwarnings("ignore:.*starved")

AS_EXACT = ["reuse.threshold=0", "reuse.clean_runs=true", "reuse.alone_runs=true"]
SKIPPING_NOTHING = {
    "none": [],
    "teacache": AS_EXACT,
    "flowcache": AS_EXACT,
    "motioncache": [*AS_EXACT, "reuse.tokens_from_step=3"],
    "forecast": ["reuse.plan=[2,2,2,2]"],
    "first_block": ["reuse.threshold=0"],
}
SKIPPING = {
    "teacache": ["reuse.threshold=0.3", "reuse.warmup_steps=1"],
    "flowcache": ["reuse.threshold=0.1", "reuse.warmup_steps=1"],
    "motioncache": ["reuse.threshold=0.1", "reuse.warmup_steps=1", "reuse.tokens_from_step=3"],
    "forecast": ["reuse.plan=[2,1,2,1]"],
}
CASES = ["distill_t2v", "distill_i2v", "base_v2v"]


def call(pipe, case, **arguments):
    if "height" not in arguments:
        arguments["prefix_latents"] = case.tensors.get("prefix_latents")
    embeds = case.tensors["prompt_embeds"]
    return pipe(prompt_embeds=embeds, num_inference_steps=8, num_frames=40, output_type="latent", **arguments)


@pytest.mark.parametrize("name", CASES)
def test_skipping_nothing_is_exact(case, relative_error, name):
    case = case(name)
    pipe = case.pipeline()
    exact = call(pipe, case)
    for policy, overrides in SKIPPING_NOTHING.items():
        out = call(pipe.variant(f"reuse={policy}", *overrides), case)
        assert relative_error(out.latents, exact.latents) < 1e-6, policy


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("policy", SKIPPING)
@pytest.mark.slow
def test_a_second_call_equals_a_fresh_pipelines(case, name, policy):
    case = case(name)
    used, fresh = (case.pipeline(f"reuse={policy}", *SKIPPING[policy]) for _ in range(2))
    first = call(used, case)
    assert all(len(steps) < 8 for steps in first.stats["computed_steps"].values())
    assert torch.equal(call(used, case, height=32, width=48).latents, call(fresh, case, height=32, width=48).latents)
    assert torch.equal(call(used, case).latents, first.latents)


@pytest.mark.parametrize("policy", ["teacache", "flowcache", "motioncache"])
def test_starving_is_reported(nano, policy):
    pipe = nano.variant(f"reuse={policy}", "reuse.threshold=0.5", "reuse.warmup_steps=2", "num_inference_steps=32")
    with pytest.warns(MagiflowWarning, match=r"starved chunk 0: it ran \d+ of 32 steps"):
        assert 0 in pipe("a red circle moves right", num_frames=16).stats["starved_chunks"]


def test_motioncache_computes_only_the_tokens_that_run(nano):
    pipe, rows = nano.variant("reuse=motioncache", "reuse.threshold=0.015"), []
    first = pipe.denoiser.layers[0].update.fc1
    with first.register_forward_hook(lambda _, x, __: rows.append(x[0].shape[:-1].numel())):
        stats = pipe("a red circle moves right", num_frames=16).stats
    assert sum(rows) == pytest.approx(stats["chunk_runs"] * pipe.settings.chunk_tokens)
    assert stats["chunk_runs"] < sum(map(len, stats["computed_steps"].values()))


def test_teacache_decides_for_the_whole_window(case):
    case = case("distill_t2v")
    computed = call(case.pipeline("reuse=teacache", *SKIPPING["teacache"]), case).stats["computed_steps"]
    shared = {step for steps in computed.values() for step in steps[1:]}
    for chunk, steps in computed.items():
        assert steps == [2 * chunk, *(step for step in range(2 * chunk + 1, 2 * chunk + 8) if step in shared)]


@dataclass(frozen=True, kw_only=True)
class Every(ReusePolicy):
    stride: int
    start: int = 0

    def choose(self, window):
        return [flight.step % self.stride == self.start for flight in window.flights]


def test_a_users_policy_plugs_in(case):
    case = case("distill_t2v")
    pipe = case.pipeline()
    assert call(pipe.variant(reuse=Every(stride=3)), case).stats["computed_steps"][1] == [2, 5, 8]
    with pytest.raises(InputError, match="skipped chunk 0's first step"):
        call(pipe.variant(reuse=Every(stride=3, start=1)), case)
