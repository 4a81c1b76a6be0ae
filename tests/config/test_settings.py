import pytest

import inference
from inference import InputError
from inference.config.compose import compose, quoted


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("height=100", "height=100 is not a multiple of 16. Use 96 or 112"),
        ("width=16", "width=16 must be a whole number from 32"),
        ("height=8192 width=8192", "over the limit"),
        ("num_frames=0", "num_frames=0 must be"),
        ("num_frames=many", "Bad value for num_frames"),
        ("num_inference_steps=10", "not a multiple of the window, 4. Use 8 or 12"),
        ("num_inference_steps=8 model.sampler.noise2clean_kvrange=[3,2,1]", "reach list's length, 3"),
        ("model.sampler.cfg_number=3", "Distilled weights take cfg_number=1"),
        ("hieght=64", "Did you mean height"),
        ("reuse.threshold=0.1", "Unknown key 'reuse.threshold'"),
        ("model=magi", "Choose from .*magi_4.5b_distill"),
        ("height", "Cannot read the override"),
        ("reuse=flowcache reuse.threshold=-1", "reuse.threshold=-1"),
        ("reuse=flowcache +reuse.treshold=1", "treshold"),
        ("reuse._target_=no.such.Policy", "Cannot import"),
    ],
)
def test_bad_settings_name_the_value_and_the_remedy(overrides, message):
    with pytest.raises(InputError, match=message):
        inference.load(*overrides.split())


@pytest.mark.parametrize("text", ["a, b", 'it\'s "so"', "${x} \\${y}", "é: #1", "1_1", "C:\\models\\"])
def test_quoted_text_stays_text(text):
    assert compose([f"model.name={quoted(text)}"]).model.name == text


@pytest.mark.parametrize("start", ["", "\ufeff", "\r\n\r\n"])
def test_a_users_config_as_editors_save_it(tmp_path, monkeypatch, start):
    (tmp_path / "reuse").mkdir()
    text = start + "_target_: inference.reuse.drift.FlowCache\r\n\r\nthreshold: 1e-2\r\n"
    (tmp_path / "reuse/mine.yaml").write_bytes(text.encode())
    monkeypatch.chdir(tmp_path)
    assert inference.load("reuse=mine").reuse.threshold == 0.01


@pytest.mark.parametrize(
    ("content", "message"),
    [("\ufeff# @package _global_\nseed: 3\n".encode(), "BOM"), ("seed: 3\n".encode("utf-16"), "UTF-8")],
)
def test_an_unreadable_preset_names_the_cause(tmp_path, monkeypatch, content, message):
    (tmp_path / "preset").mkdir()
    (tmp_path / "preset/mine.yaml").write_bytes(content)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        compose(["preset=mine"])
