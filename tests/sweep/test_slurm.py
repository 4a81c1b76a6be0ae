import pytest

from inference.sweep.slurm import leaving_none_running

submitit = pytest.importorskip("submitit", reason="needs the extra submitit")


@pytest.mark.parametrize(("ending", "done"), [(RuntimeError, "wait"), (KeyboardInterrupt, "cancel")])
def test_this_launchs_jobs_are_awaited_after_a_failure_and_cancelled_after_ctrl_c(tmp_path, monkeypatch, ending, done):
    def submit(*names):
        for name in names:
            (tmp_path / name).mkdir()
            (tmp_path / name / f"{name}_submitted.pkl").touch()

    def launch():
        with leaving_none_running(f"{tmp_path}/%j"):
            submit("2_0", "2_1")
            raise ending

    calls = []
    for action in ("wait", "cancel"):
        monkeypatch.setattr(
            submitit.SlurmJob, action, lambda job, action=action, **_: calls.append((action, job.job_id))
        )
    submit("1")
    with pytest.raises(ending):
        launch()
    assert sorted(calls) == [(done, "2_0"), (done, "2_1")]
