"""Arguments that a sweep refuses."""

import pytest

from tests.cli.sweep.common import sweep

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::inference.errors.MagiflowWarning")]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["height=64,70"], "height=70 is not a multiple of 16"),
        (["kv=full", "kv.budget=1"], "kv.budget=1 needs a method that evicts"),
        (["hydra/launcher=nowhere"], "There is no config 'hydra/launcher/nowhere'"),
        (["--metric", "math.nothing"], "Cannot import --metric math.nothing"),
        (["--metric", "ssim"], "ssim is measured wherever it applies"),
        (["--metric", "math.sqrt"], "must be a function of (frames, reference, prompt)"),
        (["--metric", "inference.evaluation.metrics.psnr"], "a second column called psnr"),
        (["--hidden", "5"], "--hidden is for recall clips"),
        (["--recall", "2", "--hidden", "61"], "--hidden 61.0 must be above 0 and at most 60"),
        (["--recall", "2", "--hidden", "nan"], "--hidden nan must be above 0"),
        (["--takes", "2", "seed=0,1"], "Give one of them"),
        (["--timed", "-1"], "--timed=-1 must be a whole number"),
        (["fps=range(1,1000)", "seed=range(200)"], "199,800 videos are over a sweep's limit of 100,000"),
    ],
)
def test_bad_input_is_refused_before_anything_is_made(tmp_path, capsys, arguments, message):
    assert sweep(tmp_path / "runs", *arguments) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "runs").exists()
