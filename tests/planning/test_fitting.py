from dataclasses import replace
from math import inf

import pytest

from inference.config.compose import compose
from inference.config.overrides import choices_in
from inference.config.placement import OFFLOAD, OFFLOAD_KV, SMALL_TILES, TEXT_ON_CARD
from inference.errors import InputError
from inference.job import ENDLESS_CHUNKS, job_for
from inference.planning.cards import CARDS
from inference.planning.check import Machine, check_fits
from inference.planning.fitting import fit
from inference.planning.memory import estimate_memory
from inference.planning.timing import card_rates, estimate_time, prompt_encoding_seconds
from inference.planning.work import count_work
from inference.support.resources import bundled

GIB = 2**30
SMALL_MODELS = [
    name
    for name in choices_in("model", bundled("configs"))
    if "forcing" in name or name == "longlive" or "1.3b" in name
]


def card(gibibytes, host=inf):
    return Machine(gibibytes * GIB, host * GIB)


def planned(overrides, **fields):
    return replace(job_for(compose(overrides.split())), **fields)


def memory_of(job):
    return estimate_memory(job, count_work(job))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "gibibytes"),
    [
        *((name, 8) for name in SMALL_MODELS),
        *((f"magi_4.5b_{kind}", 24) for kind in ("base", "distill")),
        ("longlive2", 16),
        ("longlive2", 24),
    ],
)
def test_with_no_override_a_model_fits_its_card(model, gibibytes):
    job = planned(f"model={model}")
    for variant in (job, replace(job, steerable=True), job_for(job.settings, "video")):
        assert card(gibibytes).fits(memory_of(fit(variant, card(gibibytes))))


@pytest.mark.parametrize(
    ("overrides", "gibibytes", "chosen"),
    [
        ("model=longlive", 24, ()),
        ("model=longlive", 10, (SMALL_TILES,)),
        ("model=longlive", 8, (OFFLOAD_KV,)),
        ("model=longlive", 7, (OFFLOAD_KV, SMALL_TILES)),
        ("model=longlive kv.offload=false", 8, (OFFLOAD, SMALL_TILES)),
        ("model=longlive model.vae.tile_batch=4", 7, (OFFLOAD_KV, OFFLOAD)),
        ("model=longlive offload=true", 24, ()),
        ("model=magi_4.5b_distill", 8, (OFFLOAD,)),
    ],
)
def test_what_is_chosen_is_as_if_it_had_been_typed(overrides, gibibytes, chosen):
    job = fit(planned(overrides), card(gibibytes))
    assert job.fitted == chosen
    assert memory_of(job) == memory_of(planned(" ".join([overrides, *chosen])))


def test_no_other_choice_that_fits_is_faster():
    job, slow_link = planned("model=self_forcing"), CARDS["h100"]._replace(link_rate=4)
    sets = [(OFFLOAD_KV,), (OFFLOAD,), (OFFLOAD_KV, OFFLOAD), (OFFLOAD_KV, SMALL_TILES), (OFFLOAD, SMALL_TILES)]
    others = [other for other in (replace(job, fitted=one) for one in sets) if card(12).fits(memory_of(other))]
    seconds = [estimate_time(one, card_rates(one, slow_link)).total for one in (fit(job, card(12)), *others)]
    assert seconds[0] == min(seconds) < max(seconds)


def test_the_host_must_hold_what_is_offloaded():
    assert fit(planned("model=longlive"), card(8, host=6)).fitted == (OFFLOAD, SMALL_TILES)


def test_when_nothing_exact_fits_lossy_settings_are_only_suggested():
    machine = card(8, host=16)
    job = fit(planned("model=skyreels_1.3b"), machine)
    with pytest.raises(InputError, match=r"GPU memory with offload=true.*fits with one of: kv.offload=true kv.bits=4"):
        check_fits(job, machine)
    assert machine.fits(memory_of(fit(planned("model=skyreels_1.3b kv.bits=4"), machine)))


def test_an_explicit_false_is_refused_and_not_overruled():
    job = fit(planned("model=magi_4.5b_distill offload=false"), card(8))
    with pytest.raises(InputError, match="fits with one of: offload=true"):
        check_fits(job, card(8))


def test_onnx_is_never_given_offload():
    assert OFFLOAD not in fit(planned("model=magi_4.5b_distill denoiser=onnx"), card(8)).fitted


@pytest.mark.parametrize(
    ("overrides", "fields", "gibibytes", "device"),
    [
        ("", {"steerable": True}, 24, "cuda"),
        ("device=cuda:1", {"steerable": True, "chunks": ENDLESS_CHUNKS}, 24, "cuda:1"),
        ("", {"steerable": True}, 16, "cpu"),
        ("", {}, 80, "cpu"),
        ("model.text_encoder.device=cpu", {"steerable": True}, 80, "cpu"),
        ("model.text_encoder.device=cuda", {}, 24, "cuda"),
        ("", {"steerable": True, "shares_memory": True}, inf, "cpu"),
        ("", {"steerable": True, "on_gpu": False}, inf, "cpu"),
    ],
)
def test_a_session_has_umt5_on_the_card_if_nothing_must_leave_for_it(overrides, fields, gibibytes, device):
    job = fit(planned(f"model=longlive {overrides}", **fields), card(gibibytes))
    assert job.placed.model.text_encoder["device"] == device
    assert set(job.fitted) <= {TEXT_ON_CARD}


def test_a_call_beside_a_session_counts_its_text_encoder():
    job = planned("model=longlive")
    beside = fit(job, card(80), beside=replace(job, fitted=(TEXT_ON_CARD,)))
    assert memory_of(beside).gpu == memory_of(job).gpu + memory_of(job).text_encoder


def test_a_prompts_time_is_umt5s_layers_read_once_and_multiplied():
    job = planned("model=longlive")
    rates, flops = card_rates(job, CARDS["rtx4090"]), 64 * 2 * 4.6e9
    assert prompt_encoding_seconds(job, rates) == pytest.approx(9.3e9 / 20e9 + flops / 0.5e12, rel=0.02)
    on_card = prompt_encoding_seconds(replace(job, fitted=(TEXT_ON_CARD,)), rates)
    assert on_card == pytest.approx(9.3e9 / (0.75 * 1008e9) + flops / (0.7 * 165e12), rel=0.02)


def test_ranks_share_the_history_and_so_offload_less():
    alone, shared = (fit(planned("model=skyreels_1.3b", ranks=ranks), card(20)) for ranks in (1, 2))
    assert (alone.fitted, shared.fitted) == ((OFFLOAD_KV,), ())
