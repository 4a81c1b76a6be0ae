import pytest

import inference
from inference.cli.main import main
from inference.evaluation.metrics import psnr
from inference.evaluation.plan_search import cheapest_plan

PROMPT = "a red circle moves right"
SMALL = ["num_inference_steps=12", "num_frames=16", "device=cpu"]


def test_the_search_spends_runs_where_they_help():
    def measure(plan):
        return sum(plan), 10 * min(plan[2], 3) + min(plan[3], 4)

    assert cheapest_plan(measure, 5, 4, 16) == (1, 1, 1, 1)
    assert cheapest_plan(measure, 34, 4, 16) == (1, 1, 3, 4)
    assert cheapest_plan(measure, 99, 4, 3) == (3, 3, 3, 3)


def test_the_written_config_holds_the_psnr(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "prompts.txt").write_text(PROMPT)
    assert main(["calibrate", "--prompts", "prompts.txt", "--psnr", "27", *SMALL]) == 0
    assert "plain steps" in capsys.readouterr().out
    pipe = inference.load("reuse=calibrated", *SMALL)
    out, exact = pipe(PROMPT), pipe.variant("reuse=none")(PROMPT)
    assert psnr(out.frames, exact.frames) >= 27
    assert out.stats["chunk_runs"] < exact.stats["chunk_runs"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--psnr", "120"], "between 0 and 100"),
        (["-o", "plan.yaml"], "a folder named reuse"),
        (["-o", "reuse/old.yaml"], "exists"),
        (["preset=fast"], "Leave out reuse="),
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
