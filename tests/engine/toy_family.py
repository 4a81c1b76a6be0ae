"""A third family, written as a user would write one: `model=toy` with tests/engine/configs on the search path."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from einops import rearrange, repeat

from inference.family import Caption, Diffusion, Family, Geometry, Heads, ModelSettings, Positions, Run

WIDTH, HEADS, LAYERS, CHUNK_FRAMES = 16, 2, 2, 2


@dataclass(kw_only=True)
class ToySettings(ModelSettings):
    implementation = f"{__name__}.Toy"

    def geometry(self, height, width):
        return Geometry(
            grid=(CHUNK_FRAMES, height // 8, width // 8),
            layers=LAYERS,
            width=WIDTH,
            heads=HEADS,
            kv_heads=HEADS,
            head_size=WIDTH // HEADS,
            mlp_width=0,
            text_channels=WIDTH,
            text_rows=32,
            dtype=self.dtype,
            patch_size=1,
            latent_channels=3,
            time_factor=1,
        )


class Toy(Family):
    def denoiser(self, device):
        return ToyDenoiser()

    def diffusion(self, schedule, denoiser, inputs):
        return ToyDiffusion(schedule.clock, Caption(inputs.prompts[0][1]))


class ToyDiffusion(Diffusion):
    def __init__(self, clock, caption):
        self.clock, self.caption = clock, caption

    def run(self, route, latent, own, step):
        time = 1.0 if own is None else self.clock.times[own]
        return Run(route, latent, time, None, self.caption, True, Positions(route.chunk * CHUNK_FRAMES))


class ToyDenoiser:
    def __init__(self):
        generator = torch.Generator().manual_seed(0)
        self.stem, self.head = torch.randn(3, WIDTH, generator=generator), torch.randn(WIDTH, 3, generator=generator)
        self.layers = torch.randn(LAYERS, WIDTH, 3 * WIDTH, generator=generator) / WIDTH**0.5

    def embed(self, latent):
        return rearrange(latent, "c f h w -> (f h w) c") @ self.stem

    def null_caption(self):
        return torch.zeros(1, WIDTH)

    def __call__(self, runs, cache):
        streams = [self.embed(run.latent) + run.caption.rows.mean(0) + run.time for run in runs]
        for layer, weight in enumerate(self.layers):
            for run, x in zip(runs, streams, strict=True):
                q, k, v = rearrange(x @ weight, "n (three h d) -> three h n d", three=3, h=HEADS)
                x += rearrange(cache.attend(layer, run, Heads(q, k, v, x), attend), "h n d -> n (h d)")
            cache.end_layer(layer)
        return [
            (x @ self.head / 8).tanh().T.reshape(run.latent.shape) - run.latent if run.needs_velocity else None
            for run, x in zip(runs, streams, strict=True)
        ]


def attend(queries, blocks):
    keys, values = torch.cat([block.keys for block in blocks], 1), torch.cat([block.values for block in blocks], 1)
    return F.scaled_dot_product_attention(queries, keys, values)


class Letters:
    def encode(self, prompts, max_tokens):
        return [(torch.tensor(list(p.encode()[:max_tokens]))[:, None] * torch.arange(WIDTH)).sin() for p in prompts]


class Blocks:
    def encode(self, frames):
        return F.avg_pool2d(rearrange(frames, "f h w c -> c f h w") / 127.5 - 1, 8)

    def decode(self, latents):
        return (127.5 * (repeat(latents, "c f h w -> f (h 8) (w 8) c") + 1)).clamp(0, 255).to(torch.uint8)
