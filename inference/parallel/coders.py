"""The text encoder and the VAE, with their work divided among the ranks."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor

from inference.core.coders import TextEncoder
from inference.families.magi.tiling import Network, TiledVAE
from inference.families.magi.vae import ViTVAE
from inference.parallel.group import Group


@dataclass(frozen=True)
class SharedTextEncoder:
    """Only rank 0 encodes, so only one copy of T5 is ever loaded."""

    text_encoder: TextEncoder
    group: Group

    def encode(self, prompts: Sequence[str], max_tokens: int) -> list[Tensor]:
        rows = self.text_encoder.encode(prompts, max_tokens) if self.group.rank == 0 else []
        return [row.cpu() for row in self.group.gather(rows)[0]]


class SharedVAE(TiledVAE):
    """Each rank runs some of the tiles, and every rank gets all their results."""

    def __init__(self, vae: TiledVAE, group: Group) -> None:
        vars(self).update(vars(vae))
        self._vae, self._group = vae, group

    @cached_property
    def network(self) -> ViTVAE:
        return self._vae.network

    def run_tiles(self, network: Network, tiles: Sequence[Tensor]) -> list[Tensor]:
        group = self._group
        largest_first = sorted(range(len(tiles)), key=lambda index: -tiles[index].numel())
        dealt = [largest_first[rank :: group.ranks] for rank in range(group.ranks)]
        gathered = group.gather(self._vae.run_tiles(network, [tiles[index] for index in dealt[group.rank]]))
        results: dict[int, Tensor] = {}
        for indices, its_results in zip(dealt, gathered, strict=True):
            results.update(zip(indices, its_results, strict=True))
        return [results[index].to(tile.device) for index, tile in enumerate(tiles)]
