from pathlib import Path

import numpy as np
import pytest

import inference
from inference.cli.main import main
from inference.kv.eviction import Evicting
from inference.planning.work import count_work
from inference.sweep import load_results

HERE = Path(__file__).parent
TOY = (
    f"hydra.searchpath=['{HERE / 'configs'}']",
    "model=toy",
    "progress=false",
    "device=cpu",
)


@pytest.fixture(scope="module")
def toy():
    return inference.load(*TOY)


def test_it_is_short():
    assert len((HERE / "toy_family.py").read_text().splitlines()) < 120


def test_it_generates_and_its_work_is_predicted(toy):
    stream = toy.stream("x" * 32)
    assert np.concatenate(list(stream)).shape == (9, 32, 32, 3)
    work = count_work(stream.job)
    assert stream.stats["chunk_runs"] == work.chunk_runs == 5 * 4 + 4


def test_a_kv_method_bounds_its_history(toy):
    full, cut, roomy = (toy.variant(*kv)("a") for kv in (["kv=full"], ["kv=novelty"], ["kv=novelty", "kv.budget=4"]))
    assert full.stats["kv_bytes_peak"] == 4 * cut.stats["kv_bytes_peak"] == 4 * 2 * 2 * 32 * 16 * 4
    assert np.array_equal(roomy.frames, full.frames)
    assert np.array_equal(cut.frames[:4], full.frames[:4])
    assert not np.array_equal(cut.frames[4:], full.frames[4:])


def test_a_scorer_is_told_where_it_is_and_reports_its_work(toy):
    seen = []

    class Told(Evicting):
        def score(self, tokens):
            seen.append((tokens.layer, tokens.chunk, tokens.step, int(tokens.positions.max())))
            tokens.tally.flops += 1000
            return tokens.positions

    told, window = toy.variant(kv=Told())("a"), toy.variant("kv=window")("a")
    assert seen == [(layer, chunk, 4 * chunk + 4, 32 * chunk + 31) for chunk in (1, 2, 3) for layer in (0, 1)]
    assert told.stats["flops"] == window.stats["flops"] + 6000


@pytest.mark.slow
def test_it_can_be_swept(tmp_path):
    (tmp_path / "prompts.txt").write_text("one\ntwo\n")
    options = ["--prompts", str(tmp_path / "prompts.txt"), "-o", str(tmp_path / "sweep")]
    assert main(["sweep", *options, *TOY, "kv=window", "kv.budget=1,4"]) == 0
    psnr = load_results(tmp_path / "sweep").groupby("kv_bytes_peak").psnr.mean()
    assert list(psnr.index) == [8192, 32768]
    assert psnr[8192] < psnr[32768] == 100


def test_a_family_that_takes_one_prompt_has_sessions_but_refuses_another():
    with inference.load(*TOY).session("one prompt") as live:
        next(live)
        twin = live.fork()
        with pytest.raises(inference.InputError, match="takes its prompt only at the start"):
            live.set_prompt("another")
        assert (next(live) == next(twin)).all()


def test_a_family_that_cannot_move_keys_refuses_slot_positions():
    with pytest.raises(inference.InputError, match="cannot move its keys"):
        inference.load(*TOY, "kv.positions=slot")("a prompt")
