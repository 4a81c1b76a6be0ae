"""Train micro_wan's autoencoder."""

import random

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from inference.families.wan.micro_vae import GROUP_FRAMES, Autoencoder, Encoder, as_patches
from inference.families.wan.taehv import LATENT_CHANNELS, MemoryBlock
from scripts.training.micro_wan.clips import Painter, Tracks
from scripts.training.micro_wan.transformer import mixed_precision
from scripts.training.optimiser import Optimiser

LATENT_FRAMES = 3
MOST_NOISE = 0.25
"""The decoder sees latents with up to so much noise, which keeps them smooth and makes it forgive the DiT's errors."""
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
def start_from_components(encoder: Encoder, frames: Tensor) -> None:
    """Make the encoder give the frames' principal components. From a random start it is slow to find colour."""
    patches = as_patches(frames.flatten(0, 1))
    rows = rearrange(patches, "groups c (h p) (w q) -> (groups h w) (c p q)", p=2, q=2)
    variances, directions = torch.linalg.eigh(rows.T.cov().cpu().double())
    whitening = (directions / variances.sqrt()).T[-LATENT_CHANNELS:].to(rows)
    weights = dict(encoder.named_parameters())
    weights["linear.weight"].copy_(whitening.reshape_as(weights["linear.weight"]))
    weights["linear.bias"].copy_(-whitening @ rows.mean(dim=0))
    weights["out.weight"].zero_()
    weights["out.bias"].zero_()
    encoder.linear.requires_grad_(False)


def autoencoder_loss(network: Autoencoder, frames: Tensor) -> Tensor:
    """Return the error in pixels and in their gradients, plus a penalty that keeps each latent channel standard."""
    with mixed_precision(frames.device):
        latents = network.encoder(frames.flatten(0, 1)).float()
        by_frame = rearrange(latents, "(clips f) c h w -> f clips c h w", clips=len(frames))
        amount = MOST_NOISE * torch.rand(len(frames), 1, 1, 1, device=frames.device)
        decoded = network.decoder(by_frame + amount * torch.randn_like(by_frame), {})
    error = rearrange(decoded.float(), "f clips rgb h w -> clips f h w rgb") - frames / 255
    edges = error.diff(dim=2).abs().mean() + error.diff(dim=3).abs().mean()
    deviation, mean = torch.std_mean(latents, dim=(0, 2, 3))
    penalty = mean.square().mean() + F.mse_loss(deviation, torch.ones_like(deviation))
    return error.abs().mean() + 4 * error.square().mean() + edges / 2 + 0.02 * penalty


def train_autoencoder(
    network: Autoencoder, tracks: dict[str, Tracks], painter: Painter, batch: int, minutes: float
) -> None:
    together = Tracks(*(torch.cat(field) for field in zip(*tracks.values(), strict=True)))
    samples = [_frames(together, painter, 8) for _ in range(16)]
    start_from_components(network.encoder, torch.cat(samples))
    optimiser = Optimiser(network, lambda name: not name.startswith("decoder.22."), minutes, RATE, convolutions=True)
    while not optimiser.done:
        optimiser.step(autoencoder_loss(network, _frames(together, painter, batch)))
