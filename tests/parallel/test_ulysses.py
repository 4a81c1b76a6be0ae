"""Head counts and biases that the launched ranks do not cover, with threads standing in for ranks."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
import torch

from inference.attention.dense import sdpa_attention
from inference.core.run import KV, Heads
from inference.parallel.shares import head_shares, split
from inference.parallel.ulysses import ExchangingCache, Whole


@dataclass
class ThreadGroup:
    rank: int
    ranks: int
    sent: list
    barrier: threading.Barrier

    def exchange(self, parts, shapes):
        self.sent[self.rank] = parts
        self.barrier.wait()
        received = [sent[self.rank].reshape(shape) for sent, shape in zip(self.sent, shapes, strict=True)]
        self.barrier.wait()
        return received


class BiasedCache:
    """Adds a bias for each query head, query and key."""

    def attend(self, layer, run, heads, attention):
        self.heads = heads
        bias = heads.queries[..., :1] * torch.arange(heads.keys.shape[1])
        return attention(heads.queries, [KV(heads.keys, heads.values, bias)])


@pytest.mark.parametrize(("kv_heads", "ranks", "tokens"), [(8, 3, 10), (8, 8, 5), (2, 3, 7), (2, 7, 3), (1, 4, 1)])
def test_exchanged_attention_equals_plain_attention(kv_heads, ranks, tokens):
    generator = torch.Generator().manual_seed(0)
    whole = [torch.randn(count, tokens, 8, generator=generator) for count in (3 * kv_heads, kv_heads, kv_heads)]
    stretches, sent, barrier = split(tokens, ranks), [None] * ranks, threading.Barrier(ranks, timeout=30)

    def work(rank):
        cache, own = BiasedCache(), list(stretches[rank]) or [0]
        exchanging = ExchangingCache(cache, ThreadGroup(rank, ranks, sent, barrier), {"run": Whole(None, stretches)})
        result = exchanging.attend(0, "run", Heads(*(part[:, own] for part in whole), torch.zeros(1)), sdpa_attention)
        heads = head_shares(kv_heads, ranks)[rank].heads
        assert torch.equal(cache.heads.queries, whole[0][3 * heads.start : 3 * heads.stop])
        return result[:, : len(stretches[rank])]

    with ThreadPoolExecutor(ranks) as pool:
        results = list(pool.map(work, range(ranks)))
    expected = BiasedCache().attend(0, None, Heads(*whole, None), sdpa_attention)
    torch.testing.assert_close(torch.cat(results, dim=1), expected)


def test_shares_differ_by_at_most_one():
    assert split(10, 4) == [range(3), range(3, 6), range(6, 8), range(8, 10)]
    assert [len(share.heads) for share in head_shares(8, 3)] == [3, 3, 2]
    assert head_shares(2, 4)[1:3] == [(range(1), range(2, 4)), (range(1, 2), range(2))]
