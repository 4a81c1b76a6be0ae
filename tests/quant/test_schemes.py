import math

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from inference.config.compose import compose
from inference.families.magi.layout import MagiLayout
from inference.quant import blocks
from inference.quant.feedback import ErrorFeedback
from inference.quant.fp8 import Fp8Format
from inference.quant.int4 import Int4Format, pack, unpack
from inference.quant.int8 import Int8Format
from inference.quant.scheme import InputStatistics

every_scheme = pytest.mark.parametrize("scheme", [Fp8Format(), Int8Format(), Int4Format()], ids=lambda s: s.name)
ERRORS = {"fp8": 0.035, "int8": 0.01, "int4": 0.02}


@every_scheme
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_close_to_the_exact_product(problem, scheme, dtype):
    given = problem()
    linear = given.linear(scheme)
    assert linear(given.x.to(dtype)).dtype == dtype
    assert 0 < given.error(lambda x: linear(x.to(dtype).view(4, 50, -1)).flatten(0, 1)) < ERRORS[scheme.name]


@every_scheme
def test_tensors_are_as_declared(problem, scheme):
    given = problem()
    for linear, part in zip(given.fused, scheme.quantise(given.fused, given.weight, given.statistics), strict=True):
        assert {key: (tuple(t.shape), t.dtype) for key, t in part.items()} == scheme.tensors(linear)


@every_scheme
@pytest.mark.parametrize("model", ["magi_4.5b_base", "magi_24b_base"])
def test_share_of_bf16s_bytes(scheme, model):
    for fused in MagiLayout(compose([f"model={model}", "model.shape.num_layers=1"]).model.shape).fused():
        size = sum(math.prod(shape) * dtype.itemsize for one in fused for shape, dtype in scheme.tensors(one).values())
        assert size / sum(2 * one.inputs * one.outputs for one in fused) <= (0.29 if scheme.name == "int4" else 0.53)


@pytest.mark.parametrize("scheme", [Int8Format(), Int4Format()], ids=lambda s: s.name)
def test_scaling_by_the_activations_helps(problem, scheme):
    given = problem()
    uncorrelated = InputStatistics(given.statistics.peak, given.statistics.mean_square[:, None, None])
    blind = InputStatistics(torch.ones(128), torch.ones(128, 1, 1))
    assert given.error(given.linear(scheme, uncorrelated)) < 0.5 * given.error(given.linear(scheme, blind))


def test_error_feedback_helps_on_unseen_inputs(problem):
    given = problem()
    uncorrelated = InputStatistics(given.statistics.peak, given.statistics.mean_square[:, None, None])
    assert given.error(given.linear(Int4Format())) < 0.75 * given.error(given.linear(Int4Format(), uncorrelated))


def test_error_feedback_equals_solving_for_the_rest_after_each_channel():
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(2, 100, 40, generator=generator) @ torch.randn(40, 40, generator=generator)
    moments, weight = x.mT @ x / 100, 3 * torch.randn(5, 80, generator=generator)
    got = ErrorFeedback(moments, torch.ones(80)).adjust(weight, lambda values, _: values.round()).round()

    expected = weight.double()
    for values, h in zip(expected.split(40, dim=1), moments.double(), strict=True):
        left = h.diagonal().argsort(descending=True).tolist()
        h = h + 0.01 * h.diagonal().mean() * torch.eye(40)
        while left:
            channel = left.pop(0)
            error = values[:, channel] - values[:, channel].round()
            values[:, channel] -= error
            values[:, left] += error[:, None] * torch.linalg.solve(h[left][:, left], h[left, channel])
    assert torch.equal(got, expected.round().float())


def test_packing_keeps_every_code():
    codes = torch.cartesian_prod(torch.arange(16), torch.arange(16)).to(torch.uint8)
    assert pack(codes)[:, 0].tolist() == [low + 16 * high for low, high in codes.tolist()]
    assert torch.equal(unpack(pack(codes)), codes)


@every_scheme
def test_zeros_and_silent_channels_stay_finite(problem, scheme):
    given = problem()
    given.weight[:3], given.weight[:, 5], given.weight[7] = 0, 0, 0.1
    given.x[0], given.seen[:, 9] = 0, 0
    linear = given.linear(scheme, given.observed(given.seen))
    assert given.error(linear) < 0.1
    assert not linear(given.x)[0].any()
    assert not linear(given.x)[:, :3].any()
    assert given.linear(scheme, given.observed(torch.zeros(4, 128)))(given.x).isfinite().all()


@every_scheme
def test_slicing_changes_nothing(problem, relative_error, scheme, monkeypatch):
    given = problem()
    given.weight, given.x = given.weight.repeat(12, 1), given.x.repeat(6, 1)
    given.fused = [type(given.fused[0])("a", 1, len(given.weight), 128, "m", False)]
    linear = given.linear(scheme)
    whole = torch.cat([linear(x) for x in given.x.split(200)])
    monkeypatch.setattr(blocks, "CPU_PRODUCT_VALUES", 1)
    assert given.x.numel() > blocks.CPU_ELEMENTWISE_VALUES
    assert relative_error(linear(given.x), whole) < 1e-6


@every_scheme
def test_traces_as_one_graph_for_any_length(problem, relative_error, scheme):
    given, graphs = problem(), []
    linear = given.linear(scheme)
    torch.compiler.reset()
    compiled = torch.compile(linear, backend=lambda g, _: graphs.append(g) or g, fullgraph=True, dynamic=True)
    for tokens in (50, 70):
        x = given.x[None, :tokens].bfloat16()
        assert relative_error(compiled(x), linear(x)) < 1e-6
    assert len(graphs) == 1


@every_scheme
@pytest.mark.parametrize("tokens", [3, 50])
def test_runs_on_the_meta_device(problem, scheme, tokens):
    result = problem().linear(scheme).to("meta")(torch.empty(1, tokens, 128, dtype=torch.bfloat16, device="meta"))
    assert (result.shape, result.dtype, result.device.type) == ((1, tokens, 96), torch.bfloat16, "meta")


@pytest.mark.cuda
@every_scheme
@pytest.mark.parametrize("tokens", [1, 16, 17, 200])
@pytest.mark.parametrize("compiled", [False, True])
def test_the_card_agrees_with_the_cpu(problem, relative_error, scheme, tokens, compiled):
    given = problem()
    linear, x = given.linear(scheme), given.x[:tokens].bfloat16()
    expected = linear(x)
    torch.compiler.reset()
    on_card = torch.compile(linear.cuda(), fullgraph=True, disable=not compiled)
    assert relative_error(on_card(x.cuda()), expected) < 0.02


def test_error_feedback_makes_no_float64_on_a_mac():
    made = set()

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor):
                made.add((result.device.type, result.dtype))
            return result

    with FakeTensorMode():
        moments, smooth = torch.empty(2, 16, 16, device="mps"), torch.empty(32, device="mps")
        with Recording():
            feedback = ErrorFeedback(moments, smooth)
    assert ("cpu", torch.float64) in made
    assert ("mps", torch.float64) not in made
    assert feedback.shares.device.type == feedback.channels.device.type == "mps"
