"""What can be shown of a GPU's path with any build of torch. tests/cuda_build/ goes further."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import inference
from inference.config.compose import compose
from inference.engine import offloading
from inference.engine.loading import weights_device
from inference.families.magi.dit import MagiDiT
from inference.planning.work import count_work
from inference.quant.formats import format_for


def test_offloading_fetches_each_layer_once_a_step(monkeypatch, case, relative_error):
    fetched, fetch = [], offloading.LayerStream._fetch
    monkeypatch.setattr(offloading.LayerStream, "_fetch", lambda self, i: fetched.append(i) or fetch(self, i))
    case = case("distill_v2v_default_reach")
    pipe = case.pipeline("offload=true")
    assert relative_error(case.run(pipe).latents, case.tensors["latents"]) <= case.info["tolerance"]
    generation = pipe.stream(prompt_embeds=case.tensors["prompt_embeds"], prefix_latents=case.tensors["prefix_latents"])
    assert fetched == [*range(len(pipe.denoiser.layers))] * count_work(generation.job).passes + [0]
    assert weights_device(pipe.settings, torch.device("cuda")).type == "cpu"


def test_pinned_arenas_keep_the_values_and_waste_little(monkeypatch):
    arenas, empty = [], torch.empty
    monkeypatch.setattr(offloading, "ARENA_BYTES", 1 << 18)
    monkeypatch.setattr(torch, "empty", lambda size, dtype, pin_memory: arenas.append(size) or empty(size, dtype=dtype))
    layer = [torch.randn(77, 99).bfloat16(), torch.randn(()), torch.randn(5, 999), torch.arange(99, dtype=torch.int8)]
    tensors = [tensor + index for index in range(20) for tensor in layer]
    copies = list(map(offloading.PinnedArenas(tensors).copy_of, tensors))
    assert all(got.dtype == given.dtype and torch.equal(got, given) for got, given in zip(copies, tensors, strict=True))
    assert all(size & (size - 1) == 0 for size in arenas)
    assert sum(arenas) - sum(tensor.nbytes for tensor in tensors) < len(arenas) * layer[2].nbytes


@pytest.mark.parametrize("model", ["magi_4.5b_distill", "magi_4.5b_distill_quant", "magi_24b_distill"])
def test_pinning_a_released_model_wastes_little(monkeypatch, model):
    settings, arenas = compose([f"model={model}"]), []
    specs = settings.family.layout.tensors(torch.bfloat16, format_for(settings))
    tensors, empty = [torch.empty(spec.nbytes, dtype=torch.uint8, device="meta") for spec in specs], torch.empty
    monkeypatch.setattr(torch, "empty", lambda n, dtype, **_: arenas.append(n) or empty(n, dtype=dtype, device="meta"))
    list(map(offloading.PinnedArenas(tensors).copy_of, tensors))
    assert sum(arenas) < 1.08 * sum(spec.nbytes for spec in specs)


class NoMixing(TorchDispatchMode):
    """`meta` lets some operations take CPU tensors, where CUDA would fail, or wait for a copy."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        devices = {leaf.device.type for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf) and leaf.ndim}
        assert len(devices) < 2, f"{function} mixes devices"
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ("overrides", "prefix"),
    [(("model=nano_base",), 3), (("preset=fast", "kv=full", "num_frames=16", "num_inference_steps=8"), 0)],
)
def test_the_loop_runs_on_meta_where_any_host_sync_raises(overrides, prefix):
    small = ("num_inference_steps=4", "num_frames=8", "model.shape.num_layers=2")
    pipe = inference.load(*small, *overrides, "device=meta")
    with torch.device("meta"):
        dit = MagiDiT(pipe.settings.model.shape)
    given = torch.zeros(1, 16, prefix, 8, 8) if prefix else None
    sampler = pipe.variant(denoiser=dit).stream(prompt_embeds=torch.ones(1, 3, 64), prefix_latents=given).sampler
    with NoMixing():
        steps = [sampler.advance() for _ in range(sampler.schedule.total_steps)]
    finished = dict(filter(None, steps))
    assert list(finished) == ([1, 2] if prefix else [0, 1])
    assert all(latent.is_meta and latent.shape == (16, 2, 8, 8) for latent in finished.values())
