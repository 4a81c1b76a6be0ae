import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import inference
from inference.engine.preparing import compile_layers, stream_layers, weights_device
from inference.families.magi import block
from inference.families.magi.dit import MagiDiT
from inference.planning.work import count_work
from inference.reuse.policy import ReusePolicy


@pytest.fixture
def graphs():
    """A compiler back end that only counts."""

    class Counter(list):
        def __call__(self, graph, example_inputs):
            self.append(graph)
            return graph.forward

    torch.compiler.reset()
    yield Counter()
    torch.compiler.reset()


def compiled(pipe, graphs):
    compile_layers(pipe.denoiser, lambda graph, inputs: graphs(graph, inputs))
    return pipe


def passes(case, out, relative_error):
    return relative_error(out.latents, case.tensors["latents"]) <= case.info["tolerance"]


def test_two_graphs_serve_all_layers_steps_and_histories(case, graphs, relative_error):
    case = case("base_v2v")
    assert passes(case, case.run(compiled(case.pipeline(), graphs)), relative_error)
    assert len(graphs) == 2


def test_fp8_layers_compile_whole(case, graphs, relative_error):
    case = case("distill_t2v_fp8")
    plain, traced = (
        pipe(prompt_embeds=case.tensors["prompt_embeds"], num_frames=1, num_inference_steps=4, output_type="latent")
        for pipe in (case.pipeline(), compiled(case.pipeline(), graphs))
    )
    assert relative_error(traced.latents, plain.latents) <= case.info["tolerance"]
    assert len(graphs) == 4  # the first and last layers are not quantised


def test_token_subsets_recompile_once(graphs):
    class Subsets(ReusePolicy):
        runs_subsets = True

        def choose(self, window):
            mask = torch.arange(32).reshape(2, 4, 4) < 2 + window.step
            return [flight.step == 0 or mask for flight in window.flights]

    pipe = compiled(inference.load("progress=false", "device=cpu", reuse=Subsets()), graphs)
    pipe(prompt_embeds=torch.ones(1, 3, 64), num_frames=16, num_inference_steps=8, output_type="latent")
    assert len(graphs) == 4  # for all the tokens, and for any number of them


def test_slabs_change_nothing(monkeypatch, case, relative_error):
    case = case("distill_v2v_default_reach")
    pipe = case.pipeline()
    width, tokens = pipe.settings.model.shape.hidden_size, pipe.settings.chunk_tokens
    monkeypatch.setattr(block, "SLAB_VALUES", width * (tokens // 4 + 1))
    assert len(block.slabs(tokens, width)) == 4
    assert passes(case, case.run(pipe), relative_error)


def test_offloading_fetches_each_layer_once_a_step(monkeypatch, case, relative_error):
    from diffusers.hooks.group_offloading import ModuleGroup

    fetched, onload = [], ModuleGroup.onload_
    monkeypatch.setattr(ModuleGroup, "onload_", lambda group: (fetched.extend(group.modules), onload(group)))
    case = case("distill_v2v_default_reach")
    pipe = case.pipeline("offload=true")
    assert passes(case, case.run(pipe), relative_error)
    generation = pipe.stream(prompt_embeds=case.tensors["prompt_embeds"], prefix_latents=case.tensors["prefix_latents"])
    steps = count_work(generation.job).passes
    assert [module for module in fetched if isinstance(module, block.Block)] == [*pipe.denoiser.layers] * steps
    assert pipe.denoiser.outer not in fetched
    assert weights_device(pipe.settings, torch.device("cuda")).type == "cpu"


def test_offloading_leaves_no_buffer_to_stay_on_the_gpu(case):
    pipe = case("distill_t2v_fp8").pipeline("num_frames=1", "num_inference_steps=4")
    dit, prompt = pipe.denoiser, torch.ones(1, 3, pipe.settings.geometry.text_channels)
    names, before = set(dit.state_dict()), pipe(prompt_embeds=prompt).latents
    assert list(dit.layers.buffers())
    stream_layers(dit, torch.device("cpu"))
    assert not list(dit.layers.buffers())
    assert set(dit.state_dict()) == names
    assert torch.equal(pipe(prompt_embeds=prompt).latents, before)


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
