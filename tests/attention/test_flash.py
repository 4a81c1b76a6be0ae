"""flash-attn needs a GPU, so stand-ins take its place. Their parameters are the published ones, in order."""

import sys
from dataclasses import dataclass
from inspect import Parameter, Signature
from types import SimpleNamespace

import pytest
import torch

import inference
from inference.attention.dense import sdpa_attention
from inference.attention.flash import FlashAttention
from inference.core.run import KV
from inference.errors import InputError
from inference.kv.compressor import Full

PUBLISHED = {
    2: (
        "flash_attn",
        "dropout_p softmax_scale causal window_size softcap alibi_slopes deterministic return_attn_probs",
    ),
    3: (
        "flash_attn_interface",
        "softmax_scale causal qv q_descale k_descale v_descale window_size attention_chunk softcap num_splits "
        "pack_gqa deterministic sm_margin return_attn_probs",
    ),
    4: (
        "flash_attn.cute",
        "qv gather_kv_indices softmax_scale causal window_size learnable_sink softcap num_splits pack_gqa "
        "deterministic score_mod score_mod_bwd mask_mod aux_tensors aux_scalars block_sparse_tensors "
        "block_sparse_tensors_bwd return_lse",
    ),
}


@pytest.fixture
def install(monkeypatch):
    def stand_in(version, returns_pair=False):
        module, optional = PUBLISHED[version]
        kind = Parameter.POSITIONAL_OR_KEYWORD
        required = [Parameter(name, kind) for name in "qkv"]
        signature = Signature([*required, *(Parameter(name, kind, default=None) for name in optional.split())])

        def flash_attn_func(*args, **kwargs):
            given = signature.bind(*args, **kwargs).arguments
            q, k, v, scale = (given.pop(name) for name in ("q", "k", "v", "softmax_scale"))
            assert not any(given.values())
            assert q.stride(-1) == k.stride(-1) == v.stride(-1) == 1
            k, v = (part.repeat_interleave(q.shape[2] // k.shape[2], dim=2) for part in (k, v))
            weights = (torch.einsum("bqhd,bkhd->bhqk", q, k) * scale).softmax(dim=-1)
            result = torch.einsum("bhqk,bkhd->bqhd", weights, v)
            return (result, None) if returns_pair else result

        monkeypatch.setitem(sys.modules, module, SimpleNamespace(flash_attn_func=flash_attn_func))

    return stand_in


@pytest.mark.parametrize(("version", "returns_pair"), [(2, False), (3, False), (3, True), (4, True)])
def test_each_version_gives_the_parity_result(install, case, relative_error, version, returns_pair):
    install(version, returns_pair)
    case = case("distill_v2v_default_reach")
    pipe = case.pipeline()
    pipe.denoiser.attention = FlashAttention(version)
    assert relative_error(case.run(pipe).latents, case.tensors["latents"]) <= case.info["tolerance"]


@pytest.mark.parametrize("version", PUBLISHED)
def test_a_missing_package_is_an_error_before_any_download(monkeypatch, version):
    monkeypatch.setitem(sys.modules, PUBLISHED[version][0], None)
    with pytest.raises(InputError, match=rf"needs FlashAttention {version}.*attention=auto"):
        inference.load("model=magi_4.5b_base", "attention=flash", f"attention.version={version}")


def test_what_it_cannot_do_is_refused_at_the_start(install):
    @dataclass(frozen=True)
    class Biased(Full):
        adds_bias = True

    install(2)
    with pytest.raises(InputError, match="Biased adds a bias"):
        inference.load("attention=flash", kv=Biased())
    with pytest.raises(InputError, match="needs a GPU and bfloat16"):
        inference.load("attention=flash", "device=cpu")
    with pytest.raises(InputError, match=r"attention\.version=5"):
        inference.load("attention=flash", "attention.version=5")


def test_a_bias_is_never_dropped(install):
    install(2)
    with pytest.raises(InputError, match="takes no bias"):
        FlashAttention()(torch.ones(2, 3, 8), [KV(torch.ones(1, 4, 8), torch.ones(1, 4, 8), torch.ones(1, 1, 4))])


@pytest.mark.cuda
@pytest.mark.parametrize("version", PUBLISHED)
def test_the_real_kernels(relative_error, version):
    pytest.importorskip(PUBLISHED[version][0], exc_type=ImportError)
    options = {"device": "cuda", "dtype": torch.bfloat16}
    queries = torch.randn(24, 300, 128, **options)
    blocks = [KV(*torch.randn(2, 8, length, 128, **options)) for length in (77, 300)]
    assert relative_error(FlashAttention(version)(queries, blocks), sdpa_attention(queries, blocks).cpu()) < 1e-2
