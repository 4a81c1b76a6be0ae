import pytest
import torch

from inference.attention import blocked
from inference.attention import dense as attention
from inference.attention.backends import Auto
from inference.attention.choosing import kernel_name
from inference.attention.dense import (
    auto_attention,
    blocked_attention,
    cuda_attention,
    join,
    sdpa_attention,
    widened_attention,
)
from inference.core.run import KV

HEADS, KV_HEADS, SIZE = 6, 2, 16


def reference(queries, blocks):
    """Straight from the definition, head by head, in fp64."""
    results = []
    for head, q in enumerate(queries.double()):
        group = head // (HEADS // KV_HEADS)
        logits = [
            q @ keys[group].double().T / SIZE**0.5 + (0 if bias is None else bias[head * len(bias) // HEADS])
            for keys, _, bias in blocks
        ]
        values = torch.cat([block.values[group] for block in blocks]).double()
        results.append(torch.cat(logits, dim=1).softmax(dim=1) @ values)
    return torch.stack(results)


def inputs(tokens, lengths, bias=None, dtype=torch.float32):
    torch.manual_seed(tokens)
    blocks = [KV(*torch.randn(2, KV_HEADS, length, SIZE).to(dtype)) for length in lengths]
    if bias:
        blocks[0] = blocks[0]._replace(bias=torch.randn(*bias, lengths[0]))
    return torch.randn(HEADS, tokens, SIZE).to(dtype), blocks


def as_on(generation):
    return lambda queries, blocks: cuda_attention(queries, join(blocks, HEADS), generation)


@pytest.mark.parametrize("backend", [sdpa_attention, blocked_attention, widened_attention, as_on(7), as_on(9)])
@pytest.mark.parametrize("bias", [None, (KV_HEADS, 1), (HEADS, 1), (HEADS, 301)])
@pytest.mark.parametrize("lengths", [(40,), (7, 33, 1)])
def test_back_ends_match_the_definition(monkeypatch, relative_error, backend, bias, lengths):
    monkeypatch.setattr(blocked, "BLOCK_QUERIES", 128)  # several blocks, the last ones short
    monkeypatch.setattr(blocked, "BLOCK_LOGITS", 128 * 16)
    queries, blocks = inputs(301, lengths, bias)
    assert relative_error(backend(queries, blocks), reference(queries, blocks)) < 1e-6


@pytest.mark.parametrize("units", [False, True])
def test_large_bf16_runs_on_a_cpu_read_history_in_place(monkeypatch, relative_error, units):
    monkeypatch.setattr(attention, "multiplies_bf16", lambda device: units)
    queries, blocks = inputs(256, (256, 256, 256), dtype=torch.bfloat16)
    expected = reference(queries, blocks)
    monkeypatch.delattr(attention, "join")
    assert relative_error(auto_attention(queries, blocks), expected) < 1e-2


@pytest.fixture
def kernel_calls(monkeypatch):
    """The arguments that reach SDPA, and the order in which it would then try its kernels."""
    calls, sdpa = [], attention.F.scaled_dot_product_attention

    def noting(*arguments, **options):
        calls.append((arguments, torch._C._get_sdp_priority_order()))
        return sdpa(*arguments, **options)

    monkeypatch.setattr(attention.F, "scaled_dot_product_attention", noting)
    return calls


@pytest.mark.parametrize("generation", [8, 9, 10, 12])
def test_the_choice_of_cudnn_is_left_to_pytorch(kernel_calls, generation):
    as_on(generation)(*inputs(4, (4,), dtype=torch.bfloat16))
    assert [order for _, order in kernel_calls] == [torch._C._get_sdp_priority_order()]


@pytest.mark.parametrize("bias", [None, (KV_HEADS, 1)])
def test_a_t4_gets_what_its_fused_kernel_takes(kernel_calls, relative_error, bias):
    """That is fp16, and as many KV heads as query heads; the repeated heads are not copied."""
    queries, blocks = inputs(50, (30, 50), bias, torch.bfloat16)
    got = as_on(7)(queries, blocks)
    (((q, k, v, _), _),) = kernel_calls
    assert {q.dtype, k.dtype, v.dtype} == {torch.float16}
    assert (k.shape[:2], k.stride(1)) == (q.shape[:2], 0)
    assert got.dtype == torch.bfloat16
    assert relative_error(got, reference(queries, blocks)) < 5e-3


@pytest.mark.parametrize(("units", "name"), [(False, "SDPA in fp32"), (True, "bf16 products over blocks")])
def test_the_kernel_is_named(monkeypatch, units, name):
    monkeypatch.setattr("inference.attention.choosing.multiplies_bf16", lambda device: units)
    assert kernel_name(Auto(), torch.device("cpu"), "bfloat16") == name
    assert kernel_name(Auto(), torch.device("cpu"), "float32") == "SDPA"


@pytest.mark.cuda
def test_a_gpu_has_a_fused_kernel():
    assert "math" not in kernel_name(Auto(), torch.device("cuda"), "bfloat16")


@pytest.mark.cuda
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
@pytest.mark.parametrize("bias", [None, (KV_HEADS, 1), (HEADS, 301)])
def test_on_a_gpu(relative_error, dtype, tolerance, bias):
    queries, blocks = inputs(301, (70, 333, 1), bias, dtype)
    moved = [KV(*(None if part is None else part.cuda() for part in block)) for block in blocks]
    assert relative_error(auto_attention(queries.cuda(), moved), reference(queries, blocks)) < tolerance
