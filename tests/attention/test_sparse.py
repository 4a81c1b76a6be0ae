import math
import random
from dataclasses import asdict, replace

import pytest
import torch

from inference import InputError
from inference.attention import sparse
from inference.attention.dense import join, sdpa_attention
from inference.attention.sparse import Sparse
from inference.attention.tiles import joined_positions, tile_order
from inference.config.compose import compose, instantiate
from inference.config.replay import replay
from inference.core.components import Site
from inference.core.cost import Tally
from inference.core.run import KV
from inference.migrations.settings import as_begun
from inference.sweep.setting import Setting

PROMPT = "a red circle moves right"
SMALL = {"num_frames": 32, "num_inference_steps": 4, "output_type": "latent"}


@pytest.fixture(scope="module")
def draw(nano):
    """Uneven grids and groups; history that is whole, or evicted head by head and biased; all or some queries."""

    def drawn(seed):
        rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
        grid = rng.randint(1, 4), rng.randint(2, 7), rng.randint(2, 7)
        size, kv_heads, group, chunks = math.prod(grid), rng.randint(1, 3), rng.randint(1, 3), rng.randint(2, 4)
        positions = [range(chunk * size, (chunk + 1) * size) for chunk in range(chunks + 1)]
        blocks = [KV(*torch.randn(2, kv_heads, size, 8, generator=generator)) for _ in positions]

        def some(rows):
            return torch.rand(rows, size, generator=generator).argsort()[:, : rng.randint(1, size)].sort().values

        if seed % 2:
            positions[0] = some(kv_heads)
            count = positions[0].shape[1]
            bias = torch.randn(kv_heads, 1, count, generator=generator) if seed % 4 == 1 else None
            blocks[0] = KV(blocks[0].keys[:, :count], blocks[0].values[:, :count], bias)
        own = positions[-1] if seed % 3 else some(1) + chunks * size
        queries = 2 * torch.randn(kv_heads * group, len(own) if seed % 3 else own.shape[1], 8, generator=generator)
        site = Site(0, chunks, 0, "text", own, positions, replace(nano.settings.geometry, grid=grid), Tally())
        return queries, blocks, site, rng

    return drawn


def masked_reference(method, queries, blocks, site):
    """One softmax over all keys and all stand-ins, in which a mask picks one or the other for each tile."""
    (query_tile, tile), grid, cpu = (
        method.tile_sizes(site.geometry, queries.shape[1]),
        site.geometry.grid,
        queries.device,
    )
    kv_heads, size = len(blocks[0].keys), queries.shape[2]
    keys, values, bias = join(blocks, kv_heads)
    bias = torch.zeros(keys.shape[:2]) if bias is None else bias[:, 0]
    orders = tile_order(joined_positions(site.key_positions[:-1], cpu), grid, tile).expand(kv_heads, -1)
    query_order = tile_order(joined_positions([site.query_positions], cpu), grid, query_tile)[0]
    out = torch.empty_like(queries)
    for own, result, head in zip(
        queries, out, torch.arange(kv_heads).repeat_interleave(len(queries) // kv_heads), strict=True
    ):
        tiles = orders[head, orders.shape[1] % tile :].view(-1, tile)
        weights = bias[head, tiles].softmax(1)[..., None]
        mean_keys, mean_values = ((weights * part[head, tiles]).sum(1) for part in (keys, values))
        sizes = bias[head, tiles].logsumexp(1)
        for rows in query_order.split(query_tile):
            pooled = own[[*rows.tolist(), *[rows[-1].item()] * (query_tile - len(rows))]].mean(0)
            scores = mean_keys @ pooled / size**0.5 + sizes
            kept = torch.zeros(len(tiles), dtype=torch.bool)
            kept[scores.topk(math.ceil(method.keep * len(tiles))).indices] = True
            mask = torch.cat(
                [bias[head].index_fill(0, tiles[~kept].flatten(), -math.inf), sizes.where(~kept, -math.inf)]
            )
            logits = own[rows] @ torch.cat([keys[head], mean_keys]).T / size**0.5 + mask
            result[rows] = logits.softmax(1) @ torch.cat([values[head], mean_values])
    return out


@pytest.mark.parametrize("seed", range(36))
def test_it_equals_a_masked_reference_and_keeping_all_is_dense(draw, seed, monkeypatch):
    queries, blocks, site, rng = draw(seed)
    monkeypatch.setattr(sparse, "GATHERED_VALUES", rng.choice([1, 2000, 1 << 22]))
    monkeypatch.setattr(sparse, "HEAD_VALUES", (1, 1 << 18)[seed % 2])
    monkeypatch.setattr(sparse, "LARGE_TILE", rng.choice([2, 32]))
    method = Sparse(keep=rng.choice([0, 0.125, 0.25, 0.5, 0.75]), tile=rng.choice([None, 2, 3, 5, 8]))
    expected = masked_reference(method, queries, blocks, site)
    torch.testing.assert_close(method.self_attention(queries, blocks, site), expected)
    assert torch.equal(replace(method, keep=1).self_attention(queries, blocks, site), sdpa_attention(queries, blocks))


@pytest.mark.parametrize("seed", range(6))
def test_only_the_counted_pairs_are_computed(draw, seed, monkeypatch):
    queries, blocks, site, _ = draw(seed)
    attend_part, computed = sparse.attend_part, []

    def counting(q, k, v, bias):
        computed.append(q.shape[:3].numel() * k.shape[2])
        return attend_part(q, k, v, bias)

    monkeypatch.setattr(sparse, "attend_part", counting)
    Sparse(tile=2).self_attention(queries, blocks, site)
    choosing = math.ceil(queries.shape[1] / 2) * (sum(block.keys.shape[1] for block in blocks[:-1]) // 2) // 2
    assert sum(computed) / len(queries) + choosing == site.tally.attended_pairs


def test_bf16_stays_near_fp32(draw, relative_error):
    queries, blocks, site, _ = draw(2)
    narrow = [KV(keys.bfloat16(), values.bfloat16()) for keys, values, _ in blocks]
    got = Sparse(keep=0).self_attention(queries.bfloat16(), narrow, site)
    assert got.dtype == torch.bfloat16
    assert relative_error(got, Sparse(keep=0).self_attention(queries, blocks, site)) < 0.02


def test_tiles_are_compact_where_they_do_not_divide_the_frame():
    geometry = compose(["model=magi_4.5b_distill"]).geometry
    assert Sparse().tile_sizes(geometry, 12150) == (507, 64)
    tiles = tile_order(torch.arange(12150)[None], geometry.grid, 64)[0, : 189 * 64].view(-1, 64)
    rows, columns = ((along.amax(1) - along.amin(1) + 1).float() for along in (tiles // 45 % 45, tiles % 45))
    assert (rows.median(), columns.median()) == (6, 6)
    assert (rows.maximum(columns) > 12).sum() <= 2  # where one pair of frames ends and the next begins
    assert Sparse().pairs(geometry, 12150, 12150, 4 * 12150) / (5 * 12150**2) == pytest.approx(0.41, abs=0.005)


@pytest.mark.parametrize("kv", ["native", "full kv.bits=4", "importance", "merge kv.allocation=heads", "gated_delta"])
@pytest.mark.slow
def test_more_tiles_come_nearer_to_dense_with_every_kv(nano, relative_error, kv):
    dense = nano.variant(*f"kv={kv}".split())
    exact = dense(PROMPT, **SMALL)
    none, half, whole = (dense.variant("attention=sparse", f"attention.keep={k}")(PROMPT, **SMALL) for k in (0, 0.5, 1))
    assert torch.equal(whole.latents, exact.latents)
    assert 0 < relative_error(half.latents, exact.latents) < relative_error(none.latents, exact.latents) / 2
    assert none.stats["flops"] < half.stats["flops"] < whole.stats["flops"] == exact.stats["flops"]


@pytest.mark.parametrize("override", ["keep=1.5", "keep=true", "keep=half", "tile=1"])
def test_refusals(nano, override):
    with pytest.raises(InputError, match=f"attention.{override.partition('=')[0]}="):
        nano.variant("attention=sparse", f"attention.{override}")


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("seed", range(4))
def test_a_gpu_agrees_with_the_cpu(draw, relative_error, seed, dtype):
    queries, blocks, site, _ = draw(seed)
    method = Sparse(keep=0.25 * (dtype == torch.float32), tile=2)  # bf16 could choose other tiles
    there = [KV(*(None if part is None else part.to("cuda", dtype) for part in block)) for block in blocks]
    got = method.self_attention(queries.to("cuda", dtype), there, site)
    assert relative_error(got, method.self_attention(queries, blocks, site)) < (1e-4 if method.keep else 0.03)


@pytest.mark.parametrize(
    ("overrides", "is_dense"),
    [
        ("model=causal_forcing_framewise size=416x240", True),
        ("model=longlive2 size=416x256", True),
        ("model=longlive2 size=416x256 attention.tile=null", False),
        ("model=longlive2 size=416x256 attention.tile=16", False),
        ("model=longlive size=416x240", False),
        ("model=micro", False),
    ],
)
def test_a_released_models_small_chunks_stay_dense_unless_tiles_are_asked_for(overrides, is_dense):
    settings = compose(["attention=sparse", *overrides.split()])
    method, geometry, size = instantiate(settings.attention), settings.geometry, settings.geometry.chunk_tokens
    assert (method.pairs(geometry, size, size, size) == 2 * size**2) == is_dense
    queries, *parts = torch.randn(5, 1, size, 8, generator=torch.Generator().manual_seed(0))
    blocks, own = [KV(*parts[:2]), KV(*parts[2:])], range(size, 2 * size)
    got = method.self_attention(queries, blocks, Site(0, 1, 0, "text", own, [range(size), own], geometry, Tally()))
    assert torch.equal(got, sdpa_attention(queries, blocks)) == is_dense


@pytest.mark.parametrize("size", ["416x240", "832x480"])
def test_what_was_stored_before_auto_keeps_its_tiles(size):
    typed = ["model=causal_forcing_framewise", f"size={size}", "attention=sparse"]
    then, now = compose([*typed, "attention.tile=null"]), compose(typed)
    assert replay(asdict(then), [], typed)[0].attention["tile"] is None
    assert as_begun(now, asdict(then)).attention["tile"] is None
    assert (Setting((), then).id == Setting((), now).id) == (size == "832x480")
