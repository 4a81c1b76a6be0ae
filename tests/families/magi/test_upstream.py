import json
from dataclasses import asdict
from pathlib import Path

import pytest

from inference.config.compose import compose
from inference.errors import InputError, MagiflowWarning
from inference.families.magi.upstream import flags_in, magi_overrides, read_flowcache, read_magi_config, unused_settings

CLEAN = "rel_l1_thresh: 0.01\nwarmup_steps: 5\ndiscard_nearly_clean_chunk: true\n"


def flat(settings, prefix=""):
    if not isinstance(settings, dict):
        return {prefix[:-1]: settings}
    return {name: value for key, inner in settings.items() for name, value in flat(inner, f"{prefix}{key}.").items()}


@pytest.fixture
def config(parity):
    return parity / "cases" / "distill_t2v" / "config.json"


@pytest.mark.parametrize("size", ["4.5B", "24B"])
@pytest.mark.parametrize("kind", ["base", "distill", "distill_quant"])
def test_the_released_configs_are_our_model_choices(parity, size, kind):
    """The stored overrides are what `magi_overrides` made of MAGI-1's six configs, under its scripts' flags."""
    overrides = json.loads((parity / "release" / "overrides.json").read_text())[f"{size}_{kind}"]
    theirs, ours = (flat(asdict(compose(given))) for given in (overrides, [f"model=magi_{size.lower()}_{kind}"]))
    assert theirs.keys() == ours.keys()
    where = {"model.name", "model.weights", "model.text_encoder.path", "model.vae.path", "model.text_encoder.device"}
    assert {key: (theirs[key], ours[key]) for key in ours.keys() - where if theirs[key] != ours[key]} == {}
    assert Path(theirs["model.weights"]).name == Path(ours["model.weights"]).name


def test_flowcache_settings_carry_over(config):
    flowcache = {
        "rel_l1_thresh": 1e-05,
        "warmup_steps": 3,
        "discard_nearly_clean_chunk": False,
        "compress_kv_cache": True,
        "total_cache_chunk_nums": 6,
        "compress_strategy": "frame",
        "mix_lambda": 0.5,
        "query_granularity": "chunk",
        "score_weighting_method": "polynomial",
        "power": 2,
    }
    settings = compose(magi_overrides(config, flowcache=flowcache))
    assert settings.reuse.items() >= {"threshold": 1e-05, "warmup_steps": 3, "alone_runs": True}.items()
    kv = {"budget": 2, "strategy": "frame", "mix_lambda": 0.5, "granularity": "chunk", "weighting": "polynomial"}
    assert settings.kv.items() >= (kv | {"power": 2, "cut": "on_entry"}).items()


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n\r\n").encode(),
        CLEAN.replace("0.01", "1e-2  # slow").replace("true", "True").encode(),
    ],
)
def test_yaml_as_users_save_it(tmp_path, saved):
    (tmp_path / "f.yaml").write_bytes(saved)
    expected = {"rel_l1_thresh": 0.01, "warmup_steps": 5, "discard_nearly_clean_chunk": True}
    assert read_flowcache(tmp_path / "f.yaml") == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "none of FlowCache's settings"),
        ("- 1", "none of FlowCache's settings"),
        ("cache:\n  rel_l1_thresh: 0.01", "at its top level"),
        ("rel_l1_thresh: [", "as YAML"),
        (CLEAN + "warmup_steps: 6", "duplicate key warmup_steps"),
        (CLEAN.replace("0.01", "0,01"), "rel_l1_thresh is '0,01'. Make it a number"),
        (CLEAN.replace("true", "'false'"), "Make it true or false"),
        (CLEAN.replace("steps", "step"), "Did you mean warmup_steps"),
        ("compress_kv_cache: true\ntotal_cache_chunk_nums: 4", "leaves no history"),
    ],
)
def test_bad_yaml_is_refused(tmp_path, config, text, message):
    (tmp_path / "f.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        magi_overrides(config, flowcache=read_flowcache(tmp_path / "f.yaml"))


def test_other_flowcache_keys_are_named_and_change_nothing(config):
    with pytest.warns(MagiflowWarning, match="not used: log, debug"):
        overrides = magi_overrides(config, flowcache={"log": False, "warmup_steps": 2, "debug": True})
    assert overrides == magi_overrides(config, flowcache={"warmup_steps": 2})


def test_json_with_a_bom_and_crlf(tmp_path, config):
    (tmp_path / "c.json").write_bytes(config.read_text().replace("\n", "\r\n\r\n").encode("utf-8-sig"))
    assert read_magi_config(tmp_path / "c.json") == read_magi_config(config)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"num_steps"', '"steps"', "no field 'num_steps'"),
        ('"engine_config"', '"engine"', "lacks model_config"),
        ('"t_patch_size": 1', '"t_patch_size": 2', "t_patch_size=2"),
        ('"checkpoints/dit_a"', "null", "load=None"),
        ('"window_size": 4', '"window_size": null', "window_size=None"),
        ("{", "[", "as JSON"),
    ],
)
def test_bad_json_is_refused(tmp_path, config, old, new, message):
    (tmp_path / "c.json").write_text(config.read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        magi_overrides(tmp_path / "c.json")


def test_environment_flags():
    environment = {"PAD_HQ": "1", "PAD_DURATION": "True", "PAD_STATIC": "false", "PAD_DYNAMIC": "", "HOME": "1"}
    assert flags_in(environment) == ["PAD_HQ", "PAD_DURATION"]
    with pytest.raises(InputError, match="NEG_PROMPT=blurry is neither"):
        flags_in({"NEG_PROMPT": "blurry"})


def test_only_settings_that_are_on_get_a_line(config):
    fields = json.loads(config.read_text())["engine_config"]
    assert unused_settings(fields) == {}
    lines = unused_settings(fields | {"cp_size": 8, "pp_size": 2, "enable_cuda_graph": True})
    assert list(lines) == ["cp_size", "pp_size", "enable_cuda_graph"]
    assert "parallel=context" in lines["cp_size"]
    assert lines["enable_cuda_graph"] == "enable_cuda_graph=true is not used. Use compile=true."
