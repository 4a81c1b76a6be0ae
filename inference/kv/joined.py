"""The K/V that a run sees as one tensor, which is how a GPU's fused kernels want them."""

from collections.abc import Sequence
from itertools import takewhile

from torch import Tensor

from inference.core.run import KV


class JoinBuffer:
    """Joins blocks for the runs of one layer, copying only those that the run before did not see in the same place.

    A step's runs mostly see what the one before them saw, and themselves. So each block is copied about once a
    layer, and not once a run. What `join` returns is good until its next call.
    """

    def __init__(self) -> None:
        self._capacity = 0
        self.clear()

    def clear(self) -> None:
        """Free the buffer. Its size is remembered, so that the next layer's need not grow."""
        self._buffer: Tensor | None = None
        self._in_buffer: list[KV] = []

    def join(self, blocks: Sequence[KV]) -> Sequence[KV]:
        """Return the blocks joined into one, unless one has a bias. The last block must be the run's own."""
        *earlier, own = blocks
        if any(own.keys is block.keys for block in self._in_buffer):  # held K/V, of which some were just rewritten
            self._in_buffer = []
        if not earlier or any(block.bias is not None for block in blocks):
            return blocks
        heads, _, size = own.keys.shape
        lengths = [block.keys.shape[1] for block in blocks]
        if self._buffer is None or sum(lengths) > self._capacity:
            self.clear()
            self._capacity = max(self._capacity, sum(lengths))
            self._buffer = own.keys.new_empty(2, self._capacity, heads, size)
        keys, values = self._buffer[:, : sum(lengths)].transpose(1, 2)
        already_there = sum(1 for _ in takewhile(_same, zip(earlier, self._in_buffer, strict=False)))
        places = list(zip(blocks, keys.split(lengths, 1), values.split(lengths, 1), strict=True))
        for block, k, v in places[already_there:]:
            k.copy_(block.keys)
            v.copy_(block.values)
        self._in_buffer = list(blocks)
        return [KV(keys, values)]


def _same(pair: tuple[KV, KV]) -> bool:
    return pair[0].keys is pair[1].keys and pair[0].values is pair[1].values
