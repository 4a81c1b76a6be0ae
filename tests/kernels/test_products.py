import pytest
import torch

from inference.kernels import products
from inference.kernels.products import Linear, equal_parts, through_fp16, through_fp32


def factors(tokens=37):
    generator = torch.Generator().manual_seed(0)
    x, weight, bias = (torch.randn(*size, generator=generator).bfloat16() for size in ((2, tokens, 48), (29, 48), [29]))
    return x, weight, bias


def exact(x, weight, bias):
    return x.double() @ weight.double().T + (0 if bias is None else bias.double())


@pytest.mark.parametrize("biased", [False, True])
def test_slices_in_fp32_round_once(monkeypatch, relative_error, biased):
    monkeypatch.setattr(products, "ROW_VALUES", 48 * 20)
    monkeypatch.setattr(products, "WEIGHT_VALUES", 48 * 8)
    x, weight, bias = factors()
    bias = bias if biased else None
    assert relative_error(through_fp32(x, weight, bias, torch.bfloat16), exact(x, weight, bias).bfloat16()) < 2e-4


@pytest.mark.parametrize("loudness", [0, 1e-12, 1, 1e12])
def test_fp16_products_keep_bf16s_range(relative_error, loudness):
    x, weight, bias = factors()
    x[0] *= loudness
    got, expected = through_fp16(x, weight, None), exact(x, weight, None)
    assert got.dtype == torch.bfloat16
    assert ((got - expected).norm(dim=-1) <= 4e-3 * expected.norm(dim=-1)).all()
    assert relative_error(through_fp16(x, weight, bias), exact(x, weight, bias)) < 4e-3


def test_a_cpu_without_bf16_units_compiles_the_slices_as_one_operator(monkeypatch, relative_error):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": True})
    layer, graphs = Linear(48, 29).bfloat16().requires_grad_(False), []
    torch.compiler.reset()
    compiled = torch.compile(layer, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    for tokens in (5, 7, 9):
        x = factors(tokens)[0]
        assert torch.equal(compiled(x), layer(x))
        assert relative_error(layer(x), exact(x, layer.weight, layer.bias)) < 3e-3
    assert [graph.code.count("magiflow.widened_linear") for graph in graphs] == [1, 1]


def test_equal_parts():
    assert equal_parts(10, 4) == [slice(0, 4), slice(4, 8), slice(8, 10)]
    assert equal_parts(10, 9) == [slice(0, 5), slice(5, 10)]
    assert equal_parts(2, 0) == [slice(0, 1), slice(1, 2)]
