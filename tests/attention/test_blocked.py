import math

import pytest
import torch

from inference.attention import blocked, partial
from inference.attention.blocked import attend_head

SIZE = 16


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(blocked, "BLOCK_QUERIES", 100)
    monkeypatch.setattr(blocked, "BLOCK_LOGITS", 3200)


def definition(queries, keys, values, bias):
    logits = queries.double() @ keys.double().mT / SIZE**0.5 + (0 if bias is None else bias)
    return logits.softmax(-1) @ values.double(), logits.logsumexp(-1)


def drawn(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for shape in shapes]


@pytest.mark.parametrize("shift", [0, 50, 100, 1000, -50, -100, -1000])
def test_logits_beyond_the_range_of_exp_give_the_same_result(relative_error, shift):
    """Only some queries are shifted, so a block holds both kinds."""
    queries, keys, values, bias = drawn((250, SIZE), (70, SIZE), (70, SIZE), (250, 70))
    bias[120:130] += shift
    out = torch.empty_like(queries)
    log_mass = attend_head(queries, [(keys, values, bias)], out)
    expected, expected_mass = definition(queries, keys, values, bias)
    assert relative_error(out[120:130], expected[120:130]) < 2e-4
    assert relative_error(out[:120], expected[:120]) < 1e-6
    torch.testing.assert_close(log_mass, expected_mass.float())


def test_hidden_keys_and_empty_blocks_count_for_nothing(relative_error):
    queries, keys, values = drawn((30, SIZE), (70, SIZE), (70, SIZE))
    hidden = (keys[:40], values[:40], torch.full((1, 40), -math.inf))
    out = torch.empty_like(queries)
    attend_head(queries, [hidden, (keys[:0], values[:0], None), (keys[40:], values[40:], None)], out)
    assert relative_error(out, definition(queries, keys[40:], values[40:], None)[0]) < 1e-6


@pytest.mark.parametrize("together", [1, 2, 3])
@pytest.mark.parametrize("biased", [False, True])
def test_a_large_bf16_part_has_its_result_and_its_mass(monkeypatch, relative_error, biased, together):
    monkeypatch.setattr(partial, "BLOCK_LOGITS", together * 256 * 70)
    monkeypatch.setattr(partial, "multiplies_bf16", lambda device: True)
    *factors, bias = drawn((2, 3, 256, SIZE), (2, 3, 70, SIZE), (2, 3, 70, SIZE), (2, 3, 1, 70))
    arguments = [*(factor.bfloat16() for factor in factors), bias if biased else None]
    part, (expected, expected_mass) = partial.attend_part(*arguments), definition(*arguments)
    assert torch.equal(part.result, partial.blocked_part(*arguments).result)
    assert relative_error(part.result, expected) < 1e-2
    assert (part.log_mass - expected_mass).abs().max() < 0.03
