"""Fit micro_wan's encoder, and train its decoder. The transformer needs only the encoder, so it need not wait."""

import random

import torch
from einops import rearrange
from torch import Tensor, nn

from inference.families.wan.micro_vae import GROUP_FRAMES, Autoencoder, Encoder, as_patches
from inference.families.wan.taehv import LATENT_CHANNELS, MemoryBlock
from inference.worlds.micro.scenes import SIZE
from scripts.training.micro_wan.clips import Painter, Tracks
from scripts.training.optimiser import Optimiser

LATENT_FRAMES = 3
SIDE = 48
"""The decoder learns on squares of so many pixels."""
CLIPS_IN_A_STEP = 4
MOST_NOISE = 0.2
"""The decoder sees latents with up to so much noise, which makes it forgive the DiT's errors."""
RATE = 3e-3


def new_autoencoder() -> Autoencoder:
    """Return a network whose layers keep their input's scale, and whose first pictures are close to grey."""
    network = Autoencoder()
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
    for layer in network.decoder:
        if isinstance(layer, MemoryBlock):
            nn.init.zeros_(layer.conv.get_parameter("4.weight"))
    last = dict(network.decoder[-1].named_parameters())
    nn.init.normal_(last["weight"], std=0.02)
    nn.init.constant_(last["bias"], 0.5)
    return network.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def _frames(tracks: Tracks, painter: Painter, batch: int) -> Tensor:
    """Return a few latent frames' worth of pixels from some clips."""
    chosen = tracks.select(torch.randint(len(tracks.camera), (batch,), device=tracks.camera.device))
    latest_start = chosen.camera.shape[1] // GROUP_FRAMES - LATENT_FRAMES
    start = GROUP_FRAMES * max(0, random.randint(-2, latest_start))
    span = slice(start, start + GROUP_FRAMES * LATENT_FRAMES)
    things = random.choice([chosen.things, chosen.targets])
    return painter(chosen._replace(camera=chosen.camera[:, span]), things[:, span])


@torch.no_grad()
def fit_encoder(encoder: Encoder, tracks: Tracks, painter: Painter) -> None:
    """Make the encoder give the patches' principal components, half whitened, so that the coarse ones weigh most."""
    frames = torch.cat([_frames(tracks, painter, 8) for _ in range(32)])
    patches = as_patches(frames.flatten(0, 1)).flatten(0, 2)
    variances, directions = torch.linalg.eigh(patches.T.cov().cpu().double())
    deviations = variances[-LATENT_CHANNELS:].sqrt()
    projection = directions[:, -LATENT_CHANNELS:] / (deviations * deviations.mean()).sqrt()
    encoder.weight.copy_(projection.T)
    encoder.bias.copy_(-encoder.weight @ patches.mean(dim=0))


def decoder_loss(network: Autoencoder, frames: Tensor) -> Tensor:
    """Return the error in the pixels and in their gradients."""
    with torch.no_grad():
        latents = rearrange(network.encoder(frames.flatten(0, 1)), "(clips f) c h w -> f clips c h w", f=LATENT_FRAMES)
    amount = MOST_NOISE * torch.rand(len(frames), 1, 1, 1, device=frames.device)
    with torch.autocast(frames.device.type, torch.bfloat16, enabled=frames.is_cuda):
        decoded = network.decoder(latents + amount * torch.randn_like(latents), {})
    error = rearrange(decoded.float(), "f clips rgb h w -> clips f h w rgb") - frames / 255
    edges = error.diff(dim=2).abs().mean() + error.diff(dim=3).abs().mean()
    return error.abs().mean() + 4 * error.square().mean() + edges / 2


def train_decoder(network: Autoencoder, tracks: Tracks, painter: Painter, batch: int, minutes: float) -> None:
    last_layer = f"{len(network.decoder) - 1}."
    optimiser = Optimiser(
        network.decoder, lambda name: not name.startswith(last_layer), minutes, RATE, convolutions=True
    )
    while not optimiser.done:
        top, left = (random.randint(0, SIZE - SIDE) for _ in range(2))
        frames = _frames(tracks, painter, batch * CLIPS_IN_A_STEP)[:, :, top : top + SIDE, left : left + SIDE]
        optimiser.step(decoder_loss(network, frames))
