"""`plan` at the released sizes, against the tensors that the real code makes on the `meta` device."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from inference.cli.main import main
from inference.config.compose import compose, instantiate
from inference.engine.pipeline import Pipeline
from inference.families.wan.decoder import WanDecoder
from inference.families.wan.encoder import WanEncoder
from inference.families.wan.vae import WanVAE
from inference.families.wan.vae_files import released_22_config
from inference.planning.memory import estimate_memory
from inference.planning.work import count_work
from tests.planning.peak import Peak


def test_the_layout_is_the_releases():
    specs = compose(["model=self_forcing"]).family.layout.tensors(torch.float32)
    assert (len(specs), sum(spec.nbytes for spec in specs) // 4) == (825, 1_418_996_800)


@pytest.mark.parametrize(
    ("overrides", "switch"),
    [
        ("model=longlive", None),
        ("model=longlive", 3.5),
        ("model=self_forcing kv.bits=4", 3.5),
        ("model=causal_forcing_framewise num_frames=21", None),
    ],
)
def test_sampling(overrides, switch):
    settings = compose([*overrides.split(), "model.layers=2", "num_inference_steps=1", "device=meta", "compile=false"])
    layout, rows = settings.family.layout, torch.zeros(1, 64, 4096)
    with torch.device("meta"):
        dit = layout.empty(torch.bfloat16).requires_grad_(False)
    dit.layers.bfloat16()
    pipe = Pipeline(settings, denoiser=dit, vae=WanVAE(settings.model.vae["path"]))
    generation = pipe.stream(prompt_embeds=[(0, rows), (switch, rows)] if switch else rows)
    memory = estimate_memory(generation.job, count_work(generation.job))
    with Peak() as tracked:
        while not generation.sampler.done:
            generation.sampler.advance()
    assert memory.gpu - memory.dit == pytest.approx(tracked.peak, rel=0.15)


@pytest.mark.parametrize(("dtype", "frames"), [("bfloat16", 4), ("float32", 1)])
def test_decoding(dtype, frames):
    from diffusers import AutoencoderKLWan

    settings = compose(["model=longlive", f"model.vae.dtype={dtype}", f"model.vae.tile_batch={frames}"])
    vae, planned = instantiate(settings.model.vae), WanVAE.footprint(settings)
    with torch.device("meta"):
        network = torch.nn.Module.to(AutoencoderKLWan().requires_grad_(False), vae.dtype)
    vae._loaded.opened, weights = (network, None), sum(parameter.nbytes for parameter in network.parameters())
    vae._loaded.decoders[torch.device("meta")] = WanDecoder(network)
    stream, frame = vae.stream(), torch.empty(16, 1, 60, 104, device="meta")
    with Peak() as tracked:
        for _ in range(3):
            list(map(len, stream.values(frame)))
    state = sum(tracked.alive.values())
    with FlopCounterMode(display=False) as counter:
        list(map(len, stream.values(frame)))
    assert planned.decoder + planned.encoder == weights
    assert planned.state == pytest.approx(state, rel=0.01)
    assert planned.state + planned.scratch == pytest.approx(tracked.peak, rel=0.05)
    assert planned.flops == pytest.approx(3 * counter.get_total_flops(), rel=0.01)


@pytest.mark.parametrize("model", ["longlive", "longlive2"])
def test_encoding(model):
    from diffusers import AutoencoderKLWan

    settings, memory = compose([f"model={model}"]), {}
    with torch.device("meta"):
        network = AutoencoderKLWan.from_config(released_22_config() if model == "longlive2" else {})
        encoder = WanEncoder(network.requires_grad_(False).bfloat16())
        frames = torch.empty(4, settings.height, settings.width, 3, dtype=torch.bfloat16)
    with Peak() as tracked:
        for piece in (frames[:1], frames, frames):
            encoder(piece, memory)
    planned = WanVAE.footprint(settings).restyling
    assert planned.state == pytest.approx(sum(past.nbytes for past in memory.values()), rel=0.02)
    assert planned.state + planned.scratch == pytest.approx(tracked.peak, rel=0.05)


def test_four_minutes_of_longlive_fit_8_gb(capsys):
    main(["plan", "model=longlive", "num_frames=3841", "--memory", "8"])
    assert "It fits a card" in capsys.readouterr().out
