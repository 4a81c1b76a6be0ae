"""The bytes and the work of Wan's VAEs, from their sizes alone."""

from typing import NamedTuple

import torch

from inference.checkpoint.locate import is_remote
from inference.core.components import CodecFootprint, EncodingFootprint
from inference.core.settings import Settings, require_dtype
from inference.families.wan.files import vae_file
from inference.families.wan.shape import WAN_22_CODEC
from inference.families.wan.vae_files import vae_config
from inference.families.wan.vae_layers import PAST_FRAMES

ENLARGEMENT = 64
"""The pixels of the decoder's last stage, and of the encoder's first, for each latent pixel."""


class Half(NamedTuple):
    """A decoder or an encoder. Counts are for each latent pixel, and sums go by resolution."""

    width: int
    """The release's base width, which is the channels at the full size."""
    parameters: int
    remembered: int
    """The values of past frames that its causal convolutions keep, in base widths."""
    products: int
    """The multiply-adds of its convolutions and linears, divided by the square of the base width."""
    held: tuple[int, int] = (4, 5)
    """The most values that it holds at the full size, in base widths: for each frame in a piece, and of past frames."""
    traffic: tuple[int, int] = (0, 0)
    """The values that it moves outside its convolutions, in base widths: eagerly, and compiled."""


ENCODER_21 = Half(96, 53_596_928, 2 * (256 + 112 + 56 + 36) + 12, 28_224 + 24_992 + 12_496 + 3_520)
ENCODER_22 = ENCODER_21._replace(width=160, parameters=149_637_088, held=(5, 5))
DECODER_21 = Half(
    width=96,
    parameters=73_295_603,
    remembered=PAST_FRAMES * (44 + 4 * 26 + 16 * 12 + 64 * 7),
    products=4_754 + 21_888 + 43_520 + 41_688,
    traffic=(94_000, 13_600),
)
DECODER_22 = Half(
    width=256,
    parameters=555_051_580,
    remembered=PAST_FRAMES * (44 + 4 * 28 + 16 * 14 + 64 * 8),
    products=5_012 + 25_600 + 52_992 + 49_220,
    held=(7, 8),
    traffic=(108_400, 18_800),
)


def _half_footprint(half: Half, width: int, frames: int, size: int, settings: Settings) -> EncodingFootprint:
    """Return the figures of a half that takes so many frames at a time, in values of `size` bytes."""
    _, block, rows, columns = settings.geometry.latent_shape(settings.geometry.chunk_frames)
    values = rows * columns * width
    each_frame, past = half.held
    return EncodingFootprint(
        weights=int(half.parameters * size * (width / half.width) ** 2),
        scratch=ENLARGEMENT * values * size * (each_frame * frames + past),
        state=half.remembered * values * size,
        flops=block * values * (2 * half.products * width + 16 * rows * columns),
    )


def vae_footprint(settings: Settings) -> CodecFootprint:
    """Return the footprint of `model.vae`. One that is not local is taken to be the released one."""
    vae, geometry = settings.model.vae, settings.geometry
    require_dtype("model.vae.dtype", vae.get("dtype", "float32"))
    size, frames = getattr(torch, vae.get("dtype", "float32")).itemsize, vae.get("tile_batch", 4)
    decoder, encoder = (DECODER_22, ENCODER_22) if geometry.codec_sizes == WAN_22_CODEC else (DECODER_21, ENCODER_21)
    config = {} if is_remote(vae["path"]) else vae_config(vae_file(vae["path"]))
    width = config.get("decoder_base_dim") or config.get("base_dim", decoder.width)
    decoding = _half_footprint(decoder, width, frames, size, settings)
    encoding = _half_footprint(encoder, config.get("base_dim", encoder.width), geometry.time_factor, size, settings)
    latents = geometry.frame_tokens * geometry.patch_size**2
    eager, compiled = (geometry.chunk_frames * latents * width * size * widths for widths in decoder.traffic)
    return CodecFootprint(
        decoder=decoding.weights,
        encoder=encoding.weights,
        scratch=decoding.scratch,
        state=decoding.state,
        flops=decoding.flops,
        attention_flops=geometry.chunk_frames * 16 * width * latents**2,
        spared_by_fusing=eager - compiled,
        traffic=compiled,
        restyling=encoding,
    )
