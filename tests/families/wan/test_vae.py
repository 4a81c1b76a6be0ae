"""Copying a VAE's decoding stream, sharing the VAE between threads, and activating in slabs."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from inference.families.wan import vae_layers
from inference.families.wan.vae import WanVAE


@pytest.fixture
def vae(small_wan):
    return WanVAE(str(small_wan.root / "vae"))


def random_latents(frames, seed):
    return torch.randn(16, frames, 2, 2, generator=torch.Generator().manual_seed(seed))


def test_a_copied_stream_goes_its_own_way_with_the_same_weights(vae):
    start, stream = random_latents(2, seed=0), vae.stream()
    stream(start)
    twin = copy.deepcopy(stream)
    assert twin.vae is vae
    for seed, decode in enumerate([stream, twin], 1):
        ending, alone = random_latents(2, seed), vae.stream()
        alone(start)
        assert torch.equal(decode(ending), alone(ending))


def test_threads_share_one_network_and_encode_as_if_alone(vae):
    clips = torch.randint(256, (3, 9, 16, 16, 3), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    with ThreadPoolExecutor(3) as pool:
        networks = list(pool.map(lambda _: vae.decoder(torch.device("cpu")), clips))
        together = list(pool.map(vae.encode, clips))
    assert all(network is networks[0] for network in networks)
    torch.testing.assert_close(together, [vae.encode(clip) for clip in clips])


def test_the_size_of_the_slabs_changes_no_result(vae, monkeypatch):
    clip = torch.randint(256, (9, 16, 16, 3), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
    latents = vae.encode(clip)
    pixels = list(vae.stream().values(latents))
    monkeypatch.setattr(vae_layers, "SLAB_VALUES", 1000)
    torch.testing.assert_close(vae.encode(clip), latents)
    torch.testing.assert_close(list(vae.stream().values(latents)), pixels)


def test_the_encoder_moves_with_all_its_weights(vae):
    """It leaves the GPU after a photo, and comes back for the next."""
    encoder = vae._encoder(torch.device("cpu")).to("meta")
    held = [value for module in encoder.modules() for value in vars(module).values() if torch.is_tensor(value)]
    assert not held
    assert all(tensor.is_meta for tensor in (*encoder.parameters(), *encoder.buffers()))
