"""The VAE stage: whole frames, cut into the overlapping tiles that the ViT works on."""

from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from inference.checkpoint.locate import is_remote, vae_folder
from inference.core.settings import DTYPES
from inference.errors import require_choice, require_whole
from inference.families.magi.shape import SPACE_FACTOR, TIME_FACTOR
from inference.families.magi.vae import VaeShape, ViTVAE
from inference.families.magi.vae_files import load_vae, open_vae

PIECE_LATENTS = 3
TILE_LATENTS = 32
STRIDE_LATENTS = 24

Network = Callable[[Tensor], Tensor]


def _fade(before: Tensor, tile: Tensor, overlap: int, dim: int) -> Tensor:
    extent = min(overlap, before.shape[dim], tile.shape[dim])
    own = (torch.arange(extent, device=tile.device) / extent).reshape(-1, *[1] * (-1 - dim))
    start, rest = tile.split([extent, tile.shape[dim] - extent], dim)
    return torch.cat([torch.lerp(before.narrow(dim, -extent, extent), start, own), rest], dim)


def _stitch(tiles: Sequence[Tensor], columns: int, scale: int, from_blended: bool) -> Tensor:
    overlap, stride = (TILE_LATENTS - STRIDE_LATENTS) * scale, STRIDE_LATENTS * scale
    blended: list[Tensor] = []
    neighbours = blended if from_blended else tiles
    for index, tile in enumerate(tiles):
        if index >= columns:
            tile = _fade(neighbours[index - columns], tile, overlap, -2)
        if index % columns:
            tile = _fade(neighbours[index - 1], tile, overlap, -1)
        blended.append(tile)
    kept = [tile[..., :stride, :stride] for tile in blended]
    return torch.cat([torch.cat(kept[row : row + columns], -1) for row in range(0, len(kept), columns)], -2)


class TiledVAE:
    """Local files are checked at once. Weights load, or download, at first use, onto the input's device."""

    def __init__(self, path: str, dtype: str = "float32", scale_factor: float = 0.18215, tile_batch: int = 4) -> None:
        require_choice("model.vae.dtype", dtype, DTYPES)
        require_whole("model.vae.tile_batch", tile_batch, 1, 1024)
        self.path, self.dtype = path, getattr(torch, dtype)
        self.scale_factor, self.tile_batch = scale_factor, tile_batch
        self.shape = VaeShape() if is_remote(path) else open_vae(vae_folder(path))[0].shape
        """For a VAE that is not local, the release's is assumed."""

    @cached_property
    def network(self) -> ViTVAE:
        with torch.inference_mode(False):
            return load_vae(vae_folder(self.path), self.dtype)

    def run_tiles(self, network: Network, tiles: Sequence[Tensor]) -> list[Tensor]:
        """Each tile's result in fp32. Tiles of one shape go through in batches."""
        results: dict[int, Tensor] = {}
        for shape in dict.fromkeys(tile.shape for tile in tiles):
            alike = [index for index, tile in enumerate(tiles) if tile.shape == shape]
            for start in range(0, len(alike), self.tile_batch):
                batch = alike[start : start + self.tile_batch]
                output = network(torch.stack([tiles[index] for index in batch]).to(self.dtype))
                results.update(zip(batch, output.float(), strict=True))
        return [results[index] for index in range(len(tiles))]

    def _tiled(self, network: Network, piece: Tensor, encoding: bool) -> Tensor:
        scale_in, scale_out = (SPACE_FACTOR, 1) if encoding else (1, SPACE_FACTOR)
        size, stride = TILE_LATENTS * scale_in, STRIDE_LATENTS * scale_in
        tops, lefts = (range(0, side, stride) for side in piece.shape[-2:])
        tiles = [piece[..., top : top + size, left : left + size] for top in tops for left in lefts]
        return _stitch(self.run_tiles(network, tiles), len(lefts), scale_out, from_blended=encoding)

    @torch.no_grad()
    def encode(self, frames: Tensor) -> Tensor:
        encoder = self.network.encoder.to(frames.device)
        if len(frames) == 1:
            frames = frames.expand(TIME_FACTOR, -1, -1, -1)
        pieces = frames.movedim(-1, 0).split(PIECE_LATENTS * TIME_FACTOR, dim=1)
        latents = [self._tiled(encoder, piece / 127.5 - 1, encoding=True) for piece in pieces]
        encoder.cpu()  # it is needed once a video, so it leaves the GPU to the DiT
        return torch.cat(latents, dim=1) * self.scale_factor

    @torch.no_grad()
    def decode_values(self, latents: Tensor) -> Tensor:
        """[frames, height, width, 3] in about [-1, 1]."""
        decoder = self.network.decoder.to(latents.device)
        pieces = (latents / self.scale_factor).split(PIECE_LATENTS, dim=1)
        return torch.cat([self._tiled(decoder, piece, encoding=False) for piece in pieces], dim=1).movedim(0, -1)

    def decode(self, latents: Tensor) -> Tensor:
        pieces = (self.decode_values(piece) for piece in latents.split(PIECE_LATENTS, dim=1))
        return torch.cat([(127.5 * (piece + 1)).clamp(0, 255).to(torch.uint8) for piece in pieces]).contiguous()
