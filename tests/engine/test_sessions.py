"""A steered session gives the frames of the call with the same prompts at the same times."""

import random
from itertools import islice

import numpy as np
import pytest
import torch

from inference.kv.gated_delta import Parameters, write_parameters
from inference.support.resources import bundled

pytestmark = pytest.mark.filterwarnings("ignore::inference.MagiflowWarning")

KV_METHODS = sorted(path.stem for path in (bundled("configs") / "kv").glob("*.yaml"))
REUSE_POLICIES = sorted(path.stem for path in (bundled("configs") / "reuse").glob("*.yaml"))
MAGI = ("num_inference_steps=8", "height=32", "width=32", "model.sampler.noise2clean_kvrange=[3,2]")
LONGER_BY_CHUNKS = 12


class Viewer:
    """Steers a session at random moments, between chunks and between steps, and notes what it was told."""

    def __init__(self, pipe, seed, **arguments):
        self.pipe, self.arguments, self.random = pipe, arguments, random.Random(seed)
        self.prompts, self.chunks = {0.0: self.new_rows()}, []
        self.live = pipe.session(prompt_embeds=self.prompts[0.0], callback_on_step_end=self.at_step, **arguments)
        self.stepping = [self]

    def new_rows(self):
        generator = torch.Generator().manual_seed(self.random.getrandbits(32))
        channels = self.pipe.settings.geometry.text_channels
        return torch.randn(1, self.random.randint(2, 6), channels, generator=generator)

    def steer(self, chance):
        while self.random.random() < chance:
            self.set_prompt()

    def set_prompt(self):
        rows = self.new_rows()
        self.prompts[self.live.set_prompt(prompt_embeds=rows)] = rows

    def at_step(self, *_):
        self.stepping[0].steer(0.1)

    def step(self):
        self.stepping[0] = self
        self.steer(0.4)
        self.chunks.append(next(self.live))

    def fork(self):
        twin = object.__new__(Viewer)
        vars(twin).update(vars(self), prompts=dict(self.prompts), chunks=list(self.chunks), live=self.live.fork())
        twin.random = random.Random(self.random.getrandbits(32))
        return twin

    def check(self):
        frames = np.concatenate(self.chunks)
        longer = len(frames) + LONGER_BY_CHUNKS * self.pipe.settings.geometry.chunk_pixel_frames
        call = self.pipe.stream(prompt_embeds=sorted(self.prompts.items()), num_frames=longer, **self.arguments)
        assert np.array_equal(frames, np.concatenate(list(islice(call, len(self.chunks)))))


def steer_and_fork(pipe, seed, **arguments):
    viewer = Viewer(pipe, seed, **arguments)
    for _ in range(viewer.random.randint(2, 4)):
        viewer.step()
    twin = viewer.fork()
    twin.set_prompt()
    for _ in range(5):
        viewer.step()
        twin.step()
    assert not np.array_equal(viewer.chunks[-1], twin.chunks[-1])
    viewer.check()
    twin.check()


@pytest.fixture(scope="module")
def wan(small_wan):
    return small_wan.pipeline("height=32", "width=32")


def slow_but(quick, choices):
    return [choice if choice == quick else pytest.param(choice, marks=pytest.mark.slow) for choice in choices]


@pytest.mark.parametrize("kv", slow_but(None, KV_METHODS))
def test_magi_under_each_kv_method(nano, kv):
    steer_and_fork(nano.variant(*MAGI, f"kv={kv}"), seed=kv)


@pytest.mark.parametrize("reuse", slow_but("forecast", REUSE_POLICIES))
def test_magi_under_each_reuse_policy(nano, reuse):
    steer_and_fork(nano.variant(*MAGI, f"reuse={reuse}", "kv=importance", "kv.bits=4"), seed=reuse)


@pytest.mark.parametrize("kv", slow_but("native", KV_METHODS))
def test_wan_under_each_kv_method(wan, kv, tmp_path):
    overrides = [f"kv={kv}"]
    if kv == "gated_delta":
        geometry = wan.settings.geometry
        write_parameters(tmp_path / "gates", [Parameters.unfitted(geometry) for _ in range(geometry.layers)])
        overrides.append(f"kv.weights='{tmp_path / 'gates'}'")
    steer_and_fork(wan.variant(*overrides), seed=kv)


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        "reuse=first_block",
        "+reuse.clean_runs=false",
        "preset=realtime",
        "preset=realtime model.sampler.global_sink=false",
        "preset=realtime model.sampler.sink_decay=0.7 model.sampler.positions=slot",
        "preset=realtime kv=digest kv.positions=slot kv.cut=on_entry",
        "model.sampler.global_sink=false",
        "model.sampler.global_sink=false model.sampler.window_frames=7 model.sampler.sink_frames=2 kv.bits=4",
        "model.sampler.window_frames=null",
        "kv=importance kv.allocation=heads kv.offload=true attention=sparse",
    ],
)
def test_wan_under_other_settings(wan, overrides):
    steer_and_fork(wan.variant(*overrides.split()), seed=overrides)


@pytest.mark.slow
@pytest.mark.parametrize("start", ["image", "video"])
@pytest.mark.parametrize("family", ["magi", "wan"])
def test_from_an_image_or_a_clip(nano, wan, family, start):
    frames = np.random.default_rng(0).integers(0, 256, (13, 32, 32, 3), np.uint8)
    pipe = nano.variant(*MAGI) if family == "magi" else wan
    if (family, start) == ("wan", "image"):
        pipe = wan.variant("model.sampler.block_frames=1")
    steer_and_fork(pipe, seed=family + start, **{start: frames[0] if start == "image" else frames})


@pytest.mark.slow
def test_magis_duration_tokens_and_guidance(nano):
    pipe = nano.variant("model=nano_base", *MAGI, "model.flags=[PAD_HQ,PAD_DURATION]")
    steer_and_fork(pipe, seed=0)
