import pytest
import torch
from safetensors.torch import load_file
from torch._subclasses import FakeTensorMode

from inference.quant.fp8 import FP8, FP8_MAX, Fp8Format, Fp8Linear, SideBySide, multiplies_fp8, round_to_fp8, upcast

KINDS = ["per_tensor", "per_channel"]


def unit(parity, kind):
    tensors = load_file(parity / "units" / "fp8_linear.safetensors")
    own = {name.partition(".")[2]: tensor for name, tensor in tensors.items() if name.startswith(kind)}
    return Fp8Linear(own), tensors["x"], own["output"]


def multiplied(linear, x, native):
    return linear.product(linear.rounded(x, native), x.dtype)


@pytest.mark.parametrize("factor", [1, 3])
def test_fused_linears_round_their_input_once_only_if_their_divisors_agree(parity, factor):
    (first, x, _), (second, _, _) = unit(parity, "per_tensor"), unit(parity, "per_tensor")
    second.weight_scale, second.divisor = 2 * second.weight_scale, factor * second.divisor
    both = SideBySide([first, second])
    assert both.rounds_once == (factor == 1)
    assert torch.equal(both(x), torch.cat([first(x), second(x)], dim=1))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("native", [False, True])
def test_parity(parity, relative_error, kind, native):
    linear, x, expected = unit(parity, kind)
    got = multiplied(linear, x, native)
    assert got.dtype == torch.bfloat16
    assert relative_error(got, expected) < 5e-3


@pytest.mark.cuda
@pytest.mark.parametrize("kind", KINDS)
def test_parity_on_the_card(parity, relative_error, kind):
    linear, x, expected = unit(parity, kind)
    linear, x = linear.cuda(), x.cuda()
    assert relative_error(multiplied(linear, x, False), expected) < 5e-3
    if multiplies_fp8(x.device):
        assert torch.equal(linear(x), multiplied(linear, x, True))
    assert relative_error(linear(x), expected) < 5e-3


def test_scaled_mm_is_called_within_cudas_constraints(parity):
    """For fake CUDA tensors, torch checks strides, divisibility and the scales as the kernel does."""
    linear, x, expected = unit(parity, "per_channel")
    calls = []

    class Calls(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch._scaled_mm:
                calls.append((args, kwargs))
            return function(*args, **kwargs or {})

    with Calls():
        multiplied(linear, x, True)
    ((args, kwargs),) = calls

    def faked(value):
        is_tensor = isinstance(value, torch.Tensor)
        return (
            torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="cuda") if is_tensor else value
        )

    with FakeTensorMode():
        (a, b), kwargs = map(faked, args), {key: faked(value) for key, value in kwargs.items()}
        result = torch._scaled_mm(a, b, **kwargs)
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
        with pytest.raises(RuntimeError, match="col_major"):
            torch._scaled_mm(a, torch.empty(b.shape, dtype=FP8, device="cuda"), **kwargs)


def test_upcast_equals_torchs_for_every_number():
    codes = torch.arange(-128, 128, dtype=torch.int8)
    expected = codes.view(FP8).bfloat16()
    assert torch.equal(upcast(codes)[~expected.isnan()], expected[~expected.isnan()])


def test_rounding_equals_torchs_for_every_bf16_in_range():
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)
    values = values[values.abs() <= FP8_MAX]
    assert torch.equal(round_to_fp8(values), values.to(FP8).bfloat16())


@pytest.mark.parametrize("follows_norm", [True, False])
def test_inputs_louder_than_calibrations_do_not_saturate(problem, follows_norm):
    given = problem(follows_norm=follows_norm)
    linear = given.linear(Fp8Format())
    given.x = given.x * 3
    assert given.error(linear) < 0.04
