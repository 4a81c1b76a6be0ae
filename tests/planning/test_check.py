import pytest
import torch

import inference
from inference.errors import InputError, MagiflowWarning
from inference.planning.advice import options_that_fit
from inference.planning.check import Machine, check_fits
from inference.planning.memory import estimate_memory
from inference.planning.work import count_work

GIB = 2**30
HUGE = ("model=magi_24b_base", "device=cpu", "kv=full", "num_frames=10000000")


def memory_of(job):
    return estimate_memory(job, count_work(job))


@pytest.mark.parametrize(
    ("overrides", "machine"),
    [
        (("model=magi_4.5b_distill",), Machine(12 * GIB, 16 * GIB)),
        (("model=magi_4.5b_distill", "kv=full", "reuse=flowcache", "num_frames=240"), Machine(24 * GIB, 64 * GIB)),
    ],
)
def test_each_option_fits_when_given_as_overrides(job, overrides, machine):
    planned = job(*overrides)
    assert not machine.fits(memory_of(planned))
    options = options_that_fit(planned, count_work(planned), machine.fits)
    assert len(options) > 1
    assert [option.same_video for option in options] == sorted((o.same_video for o in options), reverse=True)
    for option in options:
        assert memory_of(job(*overrides, *option.overrides)) == option.memory
        assert machine.fits(option.memory)
        assert not any(set(other.overrides) < set(option.overrides) for other in options)


def test_the_smaller_size_is_the_largest_that_fits(job):
    planned, machine = job("model=magi_4.5b_distill"), Machine(12 * GIB, 64 * GIB)
    height, width = options_that_fit(planned, count_work(planned), machine.fits)[-1].overrides
    side = int(height.removeprefix("height="))
    assert width == f"width={side}"
    assert not machine.fits(memory_of(job("model=magi_4.5b_distill", f"height={side + 16}", f"width={side + 16}")))


def test_too_small_a_card_is_refused_and_a_tight_one_warned_of(job):
    planned = job("model=magi_4.5b_distill")
    needed = memory_of(planned).gpu
    with pytest.raises(InputError, match=r"of GPU memory.*offload=true.*check_memory=false"):
        check_fits(planned, Machine(0.9 * needed, 64 * GIB))
    with pytest.warns(MagiflowWarning, match="leaves little"):
        check_fits(planned, Machine(1.01 * needed, 64 * GIB))


@pytest.fixture
def no_downloads(monkeypatch):
    def refuse(*args, **kwargs):
        raise ConnectionAbortedError("a download began")

    monkeypatch.setattr("inference.checkpoint.fetch.fetch", refuse)


@pytest.mark.usefixtures("no_downloads")
def test_the_pipeline_refuses_before_any_download():
    with pytest.raises(InputError, match=r"of host memory.*check_memory=false"):
        inference.load(*HUGE).stream(prompt_embeds=torch.zeros(1, 4, 4096))


@pytest.mark.usefixtures("no_downloads")
def test_the_check_can_be_turned_off():
    with pytest.raises(ConnectionAbortedError):
        inference.load(*HUGE, "check_memory=false").stream(prompt_embeds=torch.zeros(1, 4, 4096))


def test_a_video_too_long_to_return_whole_is_pointed_to_stream(nano):
    arguments = {"prompt_embeds": torch.zeros(1, 4, 64), "num_frames": 10**7, "height": 1024, "width": 1024}
    with pytest.warns(MagiflowWarning), pytest.raises(InputError, match=r"pipe\.stream"):
        nano(**arguments)


class Failing:
    def __init__(self, error):
        self.error = error

    def null_caption(self):
        return torch.zeros(50, 4096)

    embed = null_caption

    def __call__(self, runs, cache):
        raise self.error


def generate_with(error, device):
    overrides = ("model=magi_4.5b_distill", "model.flags=[]", f"device={device}", "progress=false")
    inference.load(*overrides, denoiser=Failing(error))(prompt_embeds=torch.zeros(1, 4, 4096), output_type="latent")


def test_running_out_of_gpu_memory_names_the_remedies():
    error = torch.OutOfMemoryError("CUDA out of memory.")
    with pytest.raises(InputError, match=r"Out of GPU memory at 720x720\. Try offload=true \(saves 8\.\d GB") as caught:
        generate_with(error, "meta")
    assert caught.value.__cause__ is error


def test_running_out_of_host_memory_names_the_remedies():
    with pytest.raises(RuntimeError) as real:
        torch.empty(2**60, dtype=torch.uint8)
    with pytest.raises(InputError, match=r"Out of host memory.*quant=int4"):
        generate_with(real.value, "cpu")


def test_other_errors_pass_through():
    with pytest.raises(RuntimeError, match="shapes differ"):
        generate_with(RuntimeError("shapes differ"), "cpu")
