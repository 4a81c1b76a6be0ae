import json
import os
import shutil
from itertools import product

import pytest
import torch

import inference
from inference import InputError, MagiflowWarning
from inference.config.compose import compose
from inference.families.magi.cleaning import clean_caption, clean_prompt
from inference.families.magi.files import t5_folder
from inference.families.magi.text import T5Encoder
from inference.support.resources import bundled


def test_a_cached_prompt_needs_no_model(parity, tmp_path, monkeypatch):
    path = str(parity / "checkpoints/t5")
    first = T5Encoder(path, cache_dir=str(tmp_path))
    [rows] = first.encode(["a red fox"], 800)
    assert first._model is None
    monkeypatch.setattr(T5Encoder, "_run", None)
    assert torch.equal(T5Encoder(path, cache_dir=str(tmp_path)).encode(["a red fox"], 800)[0], rows)


@pytest.mark.parametrize(("limit", "value"), [("CACHED_PROMPTS", 3), ("CACHED_BYTES", 0)])
def test_the_cache_forgets_the_least_recently_used_prompts_but_none_of_one_call(
    parity, tmp_path, monkeypatch, limit, value
):
    def encode(*prompts):
        """Return whether a new process would have had to load the model."""
        for file in tmp_path.glob("*/*"):  # a second passes, since the file system's clock is coarse
            os.utime(file, (0, file.stat().st_mtime - 1))
        encoder = T5Encoder(str(parity / "checkpoints/t5"), keep_loaded=True, cache_dir=str(tmp_path))
        encoder.encode(prompts, 800)
        return encoder._model is not None

    monkeypatch.setattr(f"inference.checkpoint.text.{limit}", value)
    prompts = ["fox " * count for count in range(1, 7)]
    assert encode(*prompts[:5])
    assert not encode(*prompts[:5])
    assert not encode(prompts[0])
    assert encode(prompts[5])
    assert len(list(tmp_path.glob("*/*"))) == max(value, 1)
    assert encode(prompts[0]) == (limit == "CACHED_BYTES")


def test_bf16_is_close_and_cached_apart(parity, tmp_path, relative_error):
    full, half = (
        T5Encoder(str(parity / "checkpoints/t5"), dtype=dtype, cache_dir=str(tmp_path)).encode(["a red fox"], 800)[0]
        for dtype in ("float32", "bfloat16")
    )
    assert 0 < relative_error(half, full) < 0.05


def test_a_long_prompt_is_cut_with_a_warning(parity):
    with pytest.warns(MagiflowWarning, match="only the first 10 are read"):
        [rows] = T5Encoder(str(parity / "checkpoints/t5")).encode(["a red fox " * 20], 10)
    assert len(rows) == 10


def test_a_pickled_shard_cannot_run_code(parity, tmp_path):
    class MakesAFile:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    folder = shutil.copytree(parity / "checkpoints/t5/t5-v1_1-xxl", tmp_path / "t5")
    (folder / "model.safetensors").unlink()
    torch.save({"shared.weight": MakesAFile()}, folder / "pytorch_model-1.bin")
    index = {"metadata": {}, "weight_map": {"shared.weight": "pytorch_model-1.bin"}}
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    with pytest.raises(InputError, match="holds more than tensors"):
        T5Encoder(str(folder)).encode(["a fox"], 800)
    assert not (tmp_path / "ran").exists()


def test_cleaning_reports_what_it_loses():
    with pytest.raises(InputError, match="Nothing is left"):
        clean_prompt("一只狐狸")
    with pytest.warns(MagiflowWarning, match="shortened the prompt to 'walk past an airbus'"):
        clean_prompt("R2D2 walk past an Airbus A380", as_upstream=True)
    with pytest.warns(MagiflowWarning, match="does not know fox"):
        clean_prompt("A red fox", ["a", "red"])


@pytest.mark.parametrize(
    "prompt",
    [
        "R2D2 and C3PO walk past an Airbus A380",
        "R2D2",
        "A shipping container on a 4x4",
        "Click on play, and download page 3",
        "A C++ robot counts to 1000000",
        "100%beef on a sign.It glows",
        "a fox 在雪地里奔跑",
    ],
)
def test_cleaning_keeps_the_words_that_upstreams_deletes(prompt):
    assert clean_caption(prompt) != clean_prompt(prompt) == prompt.lower()


@pytest.mark.parametrize("prompt", ["Close-up,slow-motion,4K", "<b>Waves</b> &amp; rocks (aerial)", "“It's 5...”"])
def test_a_prompt_that_loses_no_word_is_cleaned_as_upstream_does(prompt):
    assert clean_prompt(prompt) == clean_caption(prompt)


@pytest.mark.parametrize("model", ["nano", "micro"])
def test_the_cleaner_changes_none_of_a_built_in_models_words_so_it_is_skipped(model):
    vocabulary = compose([f"model={model}"]).model.vocabulary
    every_pair = " ".join(word for pair in product(vocabulary, repeat=2) for word in pair)
    assert clean_prompt(f" {every_pair}\n", vocabulary) == clean_caption(f" {every_pair}\n") == every_pair


def test_the_stray_folder_inside_t5_is_passed_over(tmp_path):
    folder = shutil.copytree(bundled("assets") / "nano/t5/t5-v1_1-xxl", tmp_path / "t5-v1_1-xxl")
    (folder / "t5-v1_1-xxl").mkdir()
    assert t5_folder(str(folder)) == t5_folder(str(tmp_path)) == folder


@pytest.mark.slow
def test_the_prompt_is_encoded_and_t5_freed_before_the_dit_loads(monkeypatch):
    small = "num_frames=8", "num_inference_steps=4", "device=cpu", "progress=false"
    pipe, held = inference.load(*small, "model.text_encoder.keep_loaded=false"), []
    load, encoder, run = pipe.weights.denoiser, pipe.text_encoder, pipe.text_encoder._run
    monkeypatch.setattr(encoder, "_run", lambda tokens: held.append("encoded") or run(tokens))
    monkeypatch.setattr(pipe.weights, "denoiser", lambda *given: held.append(encoder._model) or load(*given))
    pipe.stream("a red circle moves right")
    assert held == ["encoded", None]
