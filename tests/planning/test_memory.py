"""The estimates, against the tensors that the real code makes on the `meta` device, at the released sizes."""

from dataclasses import replace

import pytest
import torch
from transformers import T5Config, T5EncoderModel

from inference.config.compose import compose
from inference.engine.pipeline import Pipeline
from inference.families.magi.dit import MagiDiT
from inference.families.magi.layout import MagiLayout
from inference.families.magi.text import T5Encoder
from inference.families.magi.tiling import TiledVAE
from inference.families.magi.vae import VaeShape, ViTVAE
from inference.planning.memory import estimate_memory, usable
from inference.planning.weights import dit_bytes, text_footprint, vae_footprint
from inference.planning.work import count_work
from inference.quant.formats import format_for
from tests.planning.peak import Peak

GIB = 2**30


def empty_dit(settings):
    shape, scheme = settings.model.shape, format_for(settings)
    with torch.device("meta"):
        dit = MagiDiT(shape, torch.bfloat16).requires_grad_(False).bfloat16()
        for spec in MagiLayout(shape).tensors(torch.bfloat16):
            if spec.parameter:
                parameter = dit.get_parameter(spec.parameter)
                parameter.data = parameter.data.to(spec.dtype)
        for fused in MagiLayout(shape).fused():
            if scheme and scheme.covers(fused[0]):
                described = [scheme.tensors(linear).items() for linear in fused]
                parts = [{name: torch.empty(size, dtype=dtype) for name, (size, dtype) in one} for one in described]
                dit.set_submodule(fused[0].module, scheme.build(parts))
    return dit


def nbytes(module):
    return sum(tensor.nbytes for tensor in module.state_dict().values())


@pytest.mark.parametrize(
    "overrides",
    [
        ("model=magi_4.5b_base",),
        ("model=magi_4.5b_distill", "quant=int8", "kv.bits=4"),
        ("model=magi_24b_distill", "quant=int4"),
    ],
    ids=" ".join,
)
@pytest.mark.slow
def test_sampling(job, overrides):
    small = ("model.shape.num_layers=2", "num_inference_steps=4", "num_frames=120", "model.flags=[]", "device=meta")
    small += ("model.vae.path=builtin://nano/vae",)
    planned = job(*overrides, *small, uses_vae=False)
    dit, memory = empty_dit(planned.settings), estimate_memory(planned, count_work(planned))
    pipe = Pipeline(planned.settings, denoiser=dit)
    sampler = pipe.stream(prompt_embeds=torch.zeros(1, planned.prompt_rows, 4096)).sampler
    with Peak() as tracked:
        for _ in range(5):  # until the window is full, and a chunk has finished
            sampler.advance()
    assert memory.dit == pytest.approx(nbytes(dit), rel=1e-3)
    assert memory.gpu - memory.dit == pytest.approx(tracked.peak, rel=0.15)


@pytest.mark.parametrize(("height", "width", "batch"), [(720, 720, 4), (480, 848, 1)])
def test_decoding(monkeypatch, job, height, width, batch):
    monkeypatch.setattr("inference.core.components.require_finite", lambda *_: None)
    planned = job("model=magi_4.5b_base", f"height={height}", f"width={width}", f"model.vae.tile_batch={batch}")
    vae = TiledVAE(planned.settings.model.vae["path"], "bfloat16", tile_batch=batch)
    with torch.device("meta"):
        vae._loaded.append(ViTVAE(VaeShape(depth=1)).bfloat16())
    with torch.inference_mode(), Peak() as tracked:
        vae.decode(torch.empty(16, 6, height // 8, width // 8, device="meta"))
    assert vae_footprint(planned.settings).scratch == pytest.approx(tracked.peak, rel=0.15)


def test_weights_of_the_release(job):
    with torch.device("meta"):
        vae = ViTVAE(VaeShape())
        xxl = {"d_model": 4096, "d_ff": 10240, "num_layers": 24, "num_heads": 64, "feed_forward_proj": "gated-gelu"}
        t5 = T5EncoderModel(T5Config(**xxl))
    assert 2 * vae_footprint(compose(["model=magi_4.5b_base", "model.vae.dtype=float32"])).decoder == pytest.approx(
        nbytes(vae), rel=0.01
    )
    assert t5.num_parameters() == T5Encoder.released_parameters
    assert dit_bytes(job("model=magi_4.5b_base", "model.dtype=float32").settings).total == 4 * 4_459_898_128
    assert dit_bytes(job("model=magi_24b_base", "model.dtype=float32").settings).total == 4 * 23_899_281_936


def test_a_local_t5_is_sized_from_its_config(nano):
    t5 = T5EncoderModel(T5Config.from_pretrained(nano.text_encoder.folder))
    assert text_footprint(nano.settings).weights == pytest.approx(4 * t5.num_parameters(), rel=0.01)


@pytest.mark.parametrize(
    ("overrides", "card"),
    [
        (("model=magi_4.5b_distill",), 24),
        (("model=magi_4.5b_distill", "quant=int4"), 8),
        (("model=magi_24b_distill", "quant=int4", "kv.offload=true"), 24),
    ],
)
def test_the_documented_settings_fit_without_streaming_the_weights(job, overrides, card):
    planned = job(*overrides)
    memory = estimate_memory(planned, count_work(planned))
    assert memory.dit < memory.gpu < min(card * 1e9, usable(card * GIB))


def test_offloading_moves_the_layers_to_the_host(job):
    plain, streamed = (job("model=magi_4.5b_distill", f"offload={offload}") for offload in (False, True))
    work, layers = count_work(plain), dit_bytes(plain.settings).layers
    before, after = estimate_memory(plain, work), estimate_memory(streamed, work)
    assert (before.moved, after.moved) == (0, sum(layers))
    assert before.gpu - after.gpu == sum(layers[2:])
    assert after.host - before.host >= sum(layers)


def test_ranks_split_tokens_and_heads_but_not_weights(job):
    one = job("model=magi_24b_base")
    work = count_work(one)
    alone, four, sixteen = (estimate_memory(replace(one, ranks=ranks), work) for ranks in (1, 4, 16))
    assert alone.dit == four.dit
    assert alone.history == 4 * four.history == 8 * sixteen.history  # there are 8 KV heads
    assert alone.activations / 4 < four.activations < alone.activations / 2
