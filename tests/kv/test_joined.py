import random

import pytest
import torch

from inference.attention.dense import join
from inference.core.run import KV
from inference.kv.cache import KVCache
from inference.kv.joined import JoinBuffer


def block(tokens):
    return KV(*torch.randn(2, 2, tokens, 4))


def test_any_order_of_runs_sees_its_own_blocks():
    rng, buffer, pool = random.Random(0), JoinBuffer(), [block(tokens) for tokens in (3, 5, 5, 2, 7)]
    for _ in range(300):
        blocks = pool[rng.choice([0, 0, 0, 1, 3]) :][: rng.randint(1, 5)]
        blocks[-1].values.normal_()  # as when some tokens of a held run are run again
        got, expected = join(buffer.join(blocks), 2), join(blocks, 2)
        assert torch.equal(got.keys, expected.keys)
        assert torch.equal(got.values, expected.values)


def test_what_the_last_run_saw_is_not_copied_again():
    buffer, (first, second, third) = JoinBuffer(), (block(3) for _ in range(3))
    buffer.join([first, second, third])
    buffer.clear()
    buffer.join([first, second])
    expected = join([first, second, third], 2).keys
    first.keys.zero_()
    assert torch.equal(buffer.join([first, second, third])[0].keys, expected)


def test_a_bias_is_kept():
    blocks = [block(3)._replace(bias=torch.ones(2, 1, 3)), block(2)]
    assert JoinBuffer().join(blocks) is blocks


@pytest.mark.parametrize("name", ["base_v2v", "distill_v2v_default_reach"])
def test_parity_when_joined_as_on_a_gpu(monkeypatch, case, relative_error, name):
    monkeypatch.setattr(KVCache, "_for_kernel", lambda self, blocks: self._join_buffer.join(blocks))
    case = case(name)
    assert relative_error(case.run().latents, case.tensors["latents"]) <= case.info["tolerance"]
