"""The parts of the benchmarks that can be wrong without failing: random weights, extrapolating and filling."""

import time
from itertools import islice

import pytest
import torch

import inference
from inference.checkpoint.mapped import TensorFiles
from inference.config.compose import compose
from inference.errors import InputError
from scripts.benchmarks.features.__main__ import compared
from scripts.benchmarks.features.rows import DEFAULT, PROMPT, chosen_rows
from scripts.benchmarks.features.steady import Measured, in_python
from scripts.benchmarks.features.whole import by_command
from scripts.benchmarks.gpu import time_video
from scripts.random_weights import write_random_weights

SMALL = ("model=nano_base", "model.variant=null", "num_frames=16", "progress=false", "device=cpu")


@pytest.mark.parametrize("fp8", [False, True])
def test_random_weights_load_from_shards_and_keep_the_latents_in_range(tmp_path, fp8):
    overrides = [*SMALL, "model.dtype=bfloat16", f"model.fp8={fp8}", "num_inference_steps=4"]
    model = compose(overrides).model
    overrides += write_random_weights(model, tmp_path / "a, b", shard_bytes=1 << 20)
    files = TensorFiles(tmp_path / "a, b" / model.weights_folder)
    stored = files.stored.values()
    assert len(files.paths) > 2
    assert any(tensor.dtype == "F8_E4M3" for tensor in stored) == fp8
    assert 0.5 < inference.load(*overrides)(prompt_embeds=torch.ones(1, 3, 64)).latents.std() < 3
    with pytest.raises(InputError, match="exists already"):
        write_random_weights(model, tmp_path / "a, b")


def test_sampled_steps_are_scaled_to_the_whole_runs_flops(nano):
    pipe = nano.variant("model=nano_base", "num_frames=16", "num_inference_steps=16")
    sampled, whole = time_video(pipe, whole=False), time_video(pipe, whole=True)
    assert sampled.whole_flops == whole.flops == whole.whole_flops
    assert sampled.flops / whole.flops == pytest.approx(1 / 4, abs=0.05)
    assert sampled._replace(denoising=2.0, decoding=1.0).whole_seconds == 1 + 2 * whole.flops / sampled.flops


@pytest.fixture(scope="module")
def micro_wan():
    return inference.load("model=micro_wan", "size=32x32", "model.trained_size=null", "progress=false", "device=cpu")


@pytest.mark.parametrize("method", ["kv=native", "kv=digest kv.budget=3"])
def test_a_filled_window_leaves_the_work_of_a_real_steady_block(micro_wan, method):
    pipe = micro_wan.variant(*method.split())
    with pipe.session(PROMPT) as session:
        totals = [session.stats["flops"] for _ in zip(range(5), session.latents(), strict=False)]
    _, measured = islice(in_python(pipe, DEFAULT, filling_chunks=4, timer=time.process_time), 2)
    assert measured.flops == totals[4] - totals[3]
    assert measured.tokens_read == 3 * pipe.settings.chunk_tokens


@pytest.mark.slow
def test_a_cue_adds_its_work_in_python_and_in_the_command(micro_wan, tmp_path):
    rows, job = [DEFAULT, *chosen_rows(["cue=*"], ["cue=cut"])], micro_wan.variant("num_frames=69").check(PROMPT)
    for measure in (
        lambda row: next(in_python(micro_wan, row, 4, time.process_time)),
        lambda row: by_command(job, row, tmp_path, time.process_time),
    ):
        default, prompt, blend, seed = (measure(row).flops for row in rows)
        assert default == seed < prompt <= blend


def test_a_row_takes_turns_with_the_default_so_that_a_drift_cancels():
    turns = []

    def measure(row):
        while True:
            turns.append(row.overrides)
            slowness = 2 ** ((len(turns) - 1) // 2)
            yield Measured(slowness * (1 if row is DEFAULT else 1.25), 100 if row is DEFAULT else 90, 7)

    (row,) = chosen_rows(["kv=window"], [])
    assert compared(measure, row, 3) == ("2.000", "1.25", "1.25 to 1.25", "0.90", 7)
    assert turns == [(), ["kv=window", "kv.budget=7tokens"]] * 3


def test_rows_are_chosen_by_patterns():
    assert [row.name for row in chosen_rows(["kv.bits=*", "restyle"], ["*=8"])] == ["kv.bits=4", "kv.bits=2", "restyle"]
    with pytest.raises(InputError, match="No row is called kv=diggest"):
        chosen_rows(["kv=diggest"], [])
