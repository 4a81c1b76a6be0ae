"""diffusers' real dispatcher, with a stand-in that has the published signature of `sageattn`."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from diffusers.models import attention_dispatch

import inference
from inference.attention.choosing import check_attention
from inference.attention.dense import sdpa_attention
from inference.attention.sage import SageAttention
from inference.core.run import KV
from inference.errors import InputError
from inference.kv.compressor import Full


def sageattn(q, k, v, tensor_layout="HND", is_causal=False, sm_scale=None, return_lse=False, **kwargs):
    assert (tensor_layout, is_causal, return_lse, kwargs) == ("NHD", False, False, {})
    assert q.stride(-1) == k.stride(-1) == v.stride(-1) == 1
    q, k, v = (part.transpose(1, 2) for part in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, scale=sm_scale, enable_gqa=True).transpose(1, 2)


@pytest.fixture
def sage(monkeypatch):
    monkeypatch.setattr(attention_dispatch, "sageattn", sageattn)
    return SageAttention()


def test_the_layout_gives_the_parity_result(sage, case, relative_error):
    case = case("distill_v2v_default_reach")
    pipe = case.pipeline()
    pipe.denoiser.attention = sage
    assert relative_error(case.run(pipe).latents, case.tensors["latents"]) <= case.info["tolerance"]


def test_a_missing_package_is_an_error_before_any_download(monkeypatch):
    monkeypatch.setattr(attention_dispatch, "sageattn", None)
    with pytest.raises(InputError, match=r"sageattention 2\.1\.1.*attention=auto"):
        inference.load("model=magi_4.5b_base", "attention=sage")


def test_what_it_cannot_do_is_refused(sage, monkeypatch):
    with pytest.raises(InputError, match="needs a GPU and bfloat16"):
        inference.load("attention=sage", "device=cpu")
    with pytest.raises(InputError, match="takes no bias"):
        sage(torch.ones(2, 3, 8), [KV(torch.ones(1, 4, 8), torch.ones(1, 4, 8), torch.ones(1, 1, 4))])
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(name="T4", major=7, minor=5))
    with pytest.raises(InputError, match=r"the T4 has 7\.5"):
        check_attention(sage, Full(), "bfloat16", torch.device("cuda:0"))


def test_only_cards_that_it_has_kernels_for_are_taken(sage, monkeypatch):
    def check(major, minor):
        card = SimpleNamespace(name="card", major=major, minor=minor)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
        check_attention(sage, Full(), "bfloat16", torch.device("cuda:0"))

    for capability in ((8, 0), (8, 9), (9, 0), (12, 0)):
        check(*capability)
    for major, minor in ((8, 7), (10, 0), (10, 3), (11, 0)):
        with pytest.raises(InputError, match=rf"no kernel for the card.*{major}\.{minor}"):
            check(major, minor)


@pytest.mark.cuda
@pytest.mark.parametrize("lengths", [(50,), (777, 300)])
def test_the_real_kernel_is_close_and_leaves_the_cache_alone(relative_error, lengths):
    pytest.importorskip("sageattention", "2.1.1", exc_type=ImportError)
    options = {"device": "cuda", "dtype": torch.bfloat16}
    queries = torch.randn(24, 300, 128, **options)
    blocks = [KV(*torch.randn(2, 8, length, 128, **options)) for length in lengths]
    before = blocks[0].keys.clone()
    assert (
        relative_error(SageAttention()(queries, blocks), sdpa_attention(queries, blocks).cpu())
        < SageAttention.tolerance
    )
    assert torch.equal(blocks[0].keys, before)
