"""`offload=true`: the DiT's layers stay in host memory, and each is fetched while the one before it computes."""

import threading
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from inference.core.dit import LayeredDiT
from inference.kv.offload import Fetch

ARENA_BYTES = 1 << 30
ALIGNMENT = 256


class PinnedArenas:
    """Pinned memory in a few large blocks, because PyTorch rounds the size of each up to a power of two."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        """Prepare for copies of these tensors, which are all that will be asked for."""
        self._bytes_to_come = sum(map(self._aligned_bytes, tensors))
        self._free: list[Tensor] = []

    @staticmethod
    def _aligned_bytes(tensor: Tensor) -> int:
        return -(-tensor.nbytes // ALIGNMENT) * ALIGNMENT

    def copy_of(self, tensor: Tensor) -> Tensor:
        """Return a pinned copy of the tensor, in the first block that has room for it or else in a new one."""
        size = self._aligned_bytes(tensor)
        index = next((index for index, free in enumerate(self._free) if len(free) >= size), -1)
        if index < 0:
            least = 1 << (size - 1).bit_length()  # the size, rounded up to a power of two
            useful = 1 << (self._bytes_to_come.bit_length() - 1)  # all that is to come, rounded down to one
            arena = max(least, min(ARENA_BYTES, useful))
            self._free.append(torch.empty(arena, dtype=torch.uint8, pin_memory=True))
        place = self._free[index][: tensor.nbytes]
        self._free[index] = self._free[index][size:]
        self._bytes_to_come -= size
        return place.view(tensor.dtype).view(tensor.shape).copy_(tensor)


def _pin(layers: nn.ModuleList) -> None:
    """Move the weights to pinned memory a layer at a time, so that the weights are never held twice."""
    arenas = PinnedArenas(list(layers.state_dict().values()))
    for layer in layers:
        layer.load_state_dict(
            {name: arenas.copy_of(tensor) for name, tensor in layer.state_dict().items()}, assign=True
        )


class LayerStream:
    """The hooks of all the layers. At most two layers are on the device, and the host never waits for a copy."""

    def __init__(self, layers: nn.ModuleList, device: torch.device) -> None:
        self.device = device
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self.homes = [layer.state_dict() for layer in layers]
        self._ahead: dict[int, Fetch] = {}

    def _fetch(self, index: int) -> Fetch:
        return Fetch(list(self.homes[index].values()), self.device, self.stream)

    def enter(self, index: int, layer: nn.Module, *_: object) -> None:
        """Give a layer its weights on the device, and start fetching the next layer's."""
        fetch = self._ahead.get(index)
        self._ahead.clear()
        if fetch is None:
            fetch = self._fetch(index)
        layer.load_state_dict(dict(zip(self.homes[index], fetch.result(), strict=True)), assign=True)
        following = (index + 1) % len(self.homes)
        self._ahead[following] = self._fetch(following)

    def leave(self, index: int, layer: nn.Module, *_: object) -> None:
        """Point a layer at its weights in host memory again, which frees those on the device."""
        layer.load_state_dict(self.homes[index], assign=True)


def stream_layers(dit: LayeredDiT, device: torch.device) -> None:
    """Make a DiT in host memory fetch each layer in turn. What is outside its layers moves to the device for good."""
    dit.outer.load_state_dict({name: t.to(device) for name, t in dit.outer.state_dict().items()}, assign=True)
    if device.type == "cuda":
        _pin(dit.layers)
    dit.turn = threading.Lock()
    stream = LayerStream(dit.layers, device)
    for index, layer in enumerate(dit.layers):
        layer.register_forward_pre_hook(partial(stream.enter, index))
        layer.register_forward_hook(partial(stream.leave, index), always_call=True)
