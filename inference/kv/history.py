"""One layer's K/V of finished chunks."""

from typing import Any

from inference.ops.attention import KV


class History:
    def __init__(self) -> None:
        self.chunks: dict[int, KV] = {}

    def add(self, chunk: int, kv: KV) -> None:
        self.chunks[chunk] = kv

    def forget(self, before: int) -> None:
        self.chunks = {chunk: kv for chunk, kv in self.chunks.items() if chunk >= before}

    def read(self, chunks: range) -> list[KV]:
        return [kv for chunk, kv in self.chunks.items() if chunk in chunks]

    @property
    def nbytes(self) -> int:
        return sum(t.untyped_storage().nbytes() for kv in self.chunks.values() for t in kv[:2])

    def state(self) -> dict[str, Any]:
        return {"chunks": {chunk: list(kv[:2]) for chunk, kv in self.chunks.items()}}

    def restore(self, state: dict[str, Any]) -> None:
        self.chunks = {chunk: KV(*kv) for chunk, kv in state["chunks"].items()}
