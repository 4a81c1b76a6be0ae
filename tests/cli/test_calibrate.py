import re

import pytest

import inference
from inference.cli.main import main
from inference.evaluation.attention_map import record_attention
from inference.evaluation.metrics import psnr
from inference.evaluation.plan_search import cheapest_plan, cheapest_sparse

PROMPT = "a red circle moves right"
SMALL = ["num_inference_steps=12", "num_frames=16", "device=cpu"]


def test_the_search_spends_runs_where_they_help():
    def measure(plan):
        return sum(plan), 10 * min(plan[2], 3) + min(plan[3], 4)

    assert cheapest_plan(measure, 5, 4, 16) == (1, 1, 1, 1)
    assert cheapest_plan(measure, 34, 4, 16) == (1, 1, 3, 4)
    assert cheapest_plan(measure, 99, 4, 3) == (3, 3, 3, 3)


def test_more_runs_are_taken_where_they_pay_for_less_attention():
    tried = []

    def cost(plan, keep):
        return sum(plan) * (1 + keep)

    def holds(plan, keep):
        tried.append((plan, keep))
        return keep >= (0.125 if plan[3] > 3 else 0.5)

    assert cheapest_sparse((1, 2, 3, 3), 16, cost, holds) == ((1, 2, 3, 4), 0.125)
    assert all(cost(*both) < cost((1, 2, 3, 3), 1) for both in tried)
    assert cheapest_sparse((1, 2, 3, 3), 16, cost, lambda *_: False) == ((1, 2, 3, 3), 1)


@pytest.mark.slow
def test_budgets_by_layer_are_measured_and_written(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "prompts.txt").write_text(PROMPT)
    small = ["num_inference_steps=4", "num_frames=24", "device=cpu"]
    assert main(["calibrate", "--prompts", "prompts.txt", "--layers", "kv=window", "kv.budget=0.5", *small]) == 0
    out = capsys.readouterr().out
    even, measured = map(float, re.findall(r"mean +([\d.]+) dB", out))
    assert even > measured
    assert re.search(r"but it is [\d.]+ dB worse than an even budget. Use it with: kv=calibrated", out)
    pipe = inference.load("kv=calibrated", *small)
    to_others = record_attention(pipe.variant("kv=full"), PROMPT).by_age[..., 1:].sum(3).mean((1, 2))
    assert (pipe.kv.budget, pipe.kv.allocation) == (0.5, pytest.approx(to_others, abs=1e-3))


@pytest.mark.slow
def test_the_written_config_holds_the_psnr(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "prompts.txt").write_text(PROMPT)
    assert main(["calibrate", "--prompts", "prompts.txt", "--psnr", "27", *SMALL]) == 0
    assert "plain steps" in capsys.readouterr().out
    pipe = inference.load("reuse=calibrated", *SMALL)
    out, exact = pipe(PROMPT), pipe.variant("reuse=none")(PROMPT)
    assert psnr(out.frames, exact.frames) >= 27
    assert out.stats["chunk_runs"] < exact.stats["chunk_runs"]
    sparse = inference.load("preset=calibrated", *SMALL)(PROMPT)
    assert psnr(sparse.frames, exact.frames) >= 27
    assert sparse.stats["flops"] < out.stats["flops"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--psnr", "120"], "between 0 and 100"),
        (["-o", "plan.yaml"], "a folder named reuse"),
        (["-o", "reuse/old.yaml"], "exists"),
        (["preset=fast"], "Leave out reuse="),
        (["attention=sparse"], "chooses attention.keep"),
    ],
)
def test_bad_arguments(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "prompts.txt").write_text(PROMPT)
    (tmp_path / "reuse").mkdir()
    (tmp_path / "reuse/old.yaml").write_text("mine")
    assert main(["calibrate", "--prompts", "prompts.txt", "--psnr", "30", *arguments]) == 2
    assert message in capsys.readouterr().err
    assert (tmp_path / "reuse/old.yaml").read_text() == "mine"
