"""umT5 in each of its layouts, against transformers' own loading of it."""

import json
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from inference import InputError, MagiflowWarning
from inference.checkpoint import containers, entries, t5, text
from inference.config.compose import compose, instantiate, quoted
from inference.config.replay import replay
from inference.engine.files import Files
from inference.families.wan import files
from inference.families.wan.text import UMT5Encoder
from inference.job import job_for
from inference.migrations.settings import as_begun
from inference.planning.memory import estimate_memory
from inference.planning.work import count_work

PROMPT = "a red circle moves right"
OWN_NAMES = {
    "shared": "token_embedding",
    "encoder.final_layer_norm": "norm",
    "encoder.block.": "blocks.",
    "layer.0.layer_norm": "norm1",
    "layer.0.SelfAttention.relative_attention_bias": "pos_embedding.embedding",
    "layer.0.SelfAttention": "attn",
    "layer.1.layer_norm": "norm2",
    "layer.1.DenseReluDense.wi_0": "ffn.gate.0",
    "layer.1.DenseReluDense.wi_1": "ffn.fc1",
    "layer.1.DenseReluDense.wo": "ffn.fc2",
}


@pytest.fixture
def root(small_wan, tmp_path):
    return shutil.copytree(small_wan.root, tmp_path / "root")


@pytest.fixture(scope="module")
def tensors(small_wan):
    return load_file(small_wan.root / "text_encoder/model.safetensors")


@pytest.fixture(scope="module")
def expected(small_wan):
    from transformers import T5Tokenizer, UMT5EncoderModel

    tokens = T5Tokenizer.from_pretrained(small_wan.root / "tokenizer")(PROMPT, return_tensors="pt").input_ids
    with torch.no_grad():
        return UMT5EncoderModel.from_pretrained(small_wan.root / "text_encoder")(tokens).last_hidden_state[0]


def rows(path, **options):
    return UMT5Encoder(str(path), **options).encode([PROMPT], 512)[0]


def wans_own(tensors, root, dtype=torch.float32):
    """Return a folder like Wan2.1-T2V-1.3B's, whose config.json is the transformer's."""
    folder, pattern = root.with_name("own"), "|".join(map(re.escape, OWN_NAMES))
    shutil.copytree(root / "tokenizer", folder / files.OWN_TOKENIZER)
    (folder / "config.json").write_text('{"model_type": "t2v"}')
    renamed = {re.sub(pattern, lambda found: OWN_NAMES[found[0]], name): t.to(dtype) for name, t in tensors.items()}
    torch.save(renamed, folder / files.OWN_UMT5)
    return folder


def test_an_embedding_that_is_not_tied_is_loaded(root, expected, monkeypatch):
    monkeypatch.setattr(entries, "SLAB_VALUES", 50)
    config = root / "text_encoder/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"tie_word_embeddings": False}))
    torch.testing.assert_close(rows(root), expected)


@pytest.mark.parametrize("name", ["shared.weight", "encoder.block.1.layer.1.DenseReluDense.wo.weight"])
def test_a_missing_tensor_is_refused_at_once(root, tensors, name):
    save_file({key: t for key, t in tensors.items() if key != name}, root / "text_encoder/model.safetensors")
    with pytest.raises(InputError, match=f"{name} is missing"):
        UMT5Encoder(str(root))


def test_rows_that_earlier_releases_cached_are_not_read(root, expected, tmp_path, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(text, "CACHE_FOLDER", "prompts-v1")
        earlier.setattr(UMT5Encoder, "_run", lambda *_: torch.zeros(1))
        rows(root, cache_dir=str(tmp_path))
    torch.testing.assert_close(rows(root, cache_dir=str(tmp_path)), expected)


@pytest.mark.parametrize("place", [".", files.OWN_UMT5])
def test_wans_own_file(root, tensors, expected, tmp_path, place):
    torch.testing.assert_close(rows(wans_own(tensors, root) / place, cache_dir=str(tmp_path)), expected)


@pytest.mark.slow
def test_wans_own_folder_serves_as_the_root(small_wan, root, tensors):
    folder = wans_own(tensors, root)
    shutil.copy(root / "vae/Wan2.1_VAE.pth", folder)
    got, wanted = (small_wan.pipeline(f"model.root={quoted(one)}")(PROMPT, num_frames=9) for one in (folder, root))
    assert (got.frames == wanted.frames).all()


def test_a_repack_in_scaled_fp8(root, tensors, expected, relative_error):
    stored = tensors | {"scaled_fp8": torch.zeros(0), "spiece_model": torch.zeros(9, dtype=torch.uint8)}
    for name in [name for name in tensors if "Dense" in name]:
        scale = tensors[name].abs().max() / 448
        stored |= {name: (tensors[name] / scale).to(torch.float8_e4m3fn), name.replace("weight", "scale_weight"): scale}
    save_file(stored, root / "umt5_fp8.safetensors")
    assert 0 < relative_error(rows(root / "umt5_fp8.safetensors"), expected) < 0.1


def test_a_gguf(root, tensors, expected):
    names = {
        "shared": "token_embd",
        "encoder.final_layer_norm": "enc.output_norm",
        "encoder.block.": "enc.blk.",
        "layer.0.layer_norm": "attn_norm",
        "layer.0.SelfAttention.relative_attention_bias": "attn_rel_b",
        "layer.0.SelfAttention.": "attn_",
        "layer.1.layer_norm": "ffn_norm",
        "layer.1.DenseReluDense.wi_0": "ffn_gate",
        "layer.1.DenseReluDense.wi_1": "ffn_up",
        "layer.1.DenseReluDense.wo": "ffn_down",
    }
    writer, pattern = gguf.GGUFWriter(root / "umt5.gguf", "t5encoder"), "|".join(map(re.escape, names))
    for name, tensor in tensors.items():
        writer.add_tensor(re.sub(pattern, lambda found: names[found[0]], name), tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    torch.testing.assert_close(rows(root / "umt5.gguf"), expected)


@pytest.mark.parametrize("config", ['{"model_type": "t2v"}', "[]"])
def test_a_folder_with_another_config_is_refused_by_plan_too(tmp_path, config):
    (tmp_path / "config.json").write_text(config)
    with pytest.raises(InputError, match=r"config\.json"):
        UMT5Encoder.footprint(compose(["model=self_forcing", f"model.root={quoted(tmp_path)}"]))


def test_a_file_without_a_tokenizer_takes_wans(tensors, tmp_path):
    (tmp_path / "alone").mkdir()
    save_file(tensors, file := tmp_path / "alone/umt5.safetensors")

    def asked(path):
        settings = compose(["model=self_forcing", f"model.text_encoder.path={quoted(path)}"])
        return [remote.location for remote in Files(settings, ["text_encoder"]).remote()]

    assert asked(file) == ["hf://Wan-AI/Wan2.1-T2V-1.3B-Diffusers/tokenizer"]
    assert asked(f"hf://me/wan/{files.OWN_UMT5}") == ["hf://me/wan", "hf://me/wan/google/umt5-xxl"]


def test_unknown_text_is_warned_of_when_its_token_is_3(root):
    pieces = [(piece, -1.0) for piece in ("<pad>", "</s>", "<s>", "<unk>", "▁", "▁a")]
    tokenizer = Tokenizer(models.Unigram(pieces, unk_id=3))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    tokenizer.save(str(root / "tokenizer/tokenizer.json"))
    with pytest.warns(MagiflowWarning, match="cannot read ☃,"):
        assert UMT5Encoder(str(root))._tokens("a ☃", 512) == (5, 4, 3, 1)


def test_the_same_holds_for_a_sentencepiece_file(root):
    import sentencepiece

    shutil.rmtree(root / "tokenizer")
    with (root / "text_encoder/spiece.model").open("wb") as file:
        ids = {"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3, "minloglevel": 2, "hard_vocab_limit": False}
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([PROMPT]), model_writer=file, vocab_size=30, **ids
        )
    with pytest.warns(MagiflowWarning, match="cannot read ☃,"):
        assert UMT5Encoder(str(root))._tokens("a ☃", 512)[-2:] == (3, 1)


@pytest.fixture
def loads(monkeypatch):
    """The models that have been loaded."""
    loaded, load = [], text.LoadedT5
    monkeypatch.setattr(text, "LoadedT5", lambda *given: loaded.append(None) or load(*given))
    return loaded


def test_the_model_stays_while_any_context_is_open(root, loads, monkeypatch):
    encoder = UMT5Encoder(str(root))
    monkeypatch.setattr(containers, "_first_bytes", None)  # the header is not read again
    with encoder.kept_loaded():
        assert not loads
        with encoder.kept_loaded():
            encoder.encode(["a"], 512)
        encoder.encode(["red"], 512)
        assert len(loads) == 1
    assert encoder._model is None
    encoder.encode(["circle"], 512)
    assert (len(loads), encoder._model) == (2, None)


def test_threads_load_and_encode_at_once(root, expected):
    shared, start = UMT5Encoder(str(root)), threading.Barrier(4)

    def encode(encoder):
        start.wait()
        return encoder.encode([PROMPT], 512)[0]

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(encode, [shared, shared, UMT5Encoder(str(root)), UMT5Encoder(str(root))]))
    torch.testing.assert_close(results, [expected] * 4)
    assert (torch.empty(1).device.type, torch.get_default_dtype()) == ("cpu", torch.float32)


def held_bytes(encoder):
    linears = [module for module in encoder._model._model.modules() if isinstance(module, t5.MappedLinear)]
    return sum(linear.held.nbytes for linear in linears if linear.held is not None)


@pytest.mark.parametrize("units", [True, False])
@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
def test_a_call_and_a_session_give_the_same_rows(root, tensors, expected, relative_error, monkeypatch, stored, units):
    monkeypatch.setattr(entries, "SLAB_VALUES", 10)
    monkeypatch.setattr("inference.kernels.products.multiplies_bf16", lambda device: units)
    monkeypatch.setattr(text, "host_memory_bytes", lambda: 24e9)
    encoder = UMT5Encoder(str(wans_own(tensors, root, stored)), dtype="bfloat16")
    with monkeypatch.context() as call:
        call.setattr(t5.LoadedT5, "hold", None)
        (alone,) = encoder.encode([PROMPT], 512)
    with encoder.kept_loaded():
        encoder.encode(["a"], 512)
        assert held_bytes(encoder)
        assert torch.equal(encoder.encode([PROMPT], 512)[0], alone)
    assert 0 < relative_error(alone, expected) < 0.05


def test_an_earlier_record_keeps_its_unrounded_weights_and_a_new_one_rounds_them(root, tensors):
    path = wans_own(tensors, root, torch.float32)
    today = asdict(compose(["model=self_forcing", f"model.text_encoder.path={quoted(path)}"]))
    earlier = {key: value for key, value in today.items() if key != "truncate_prompt"}
    replayed = asdict(replay(earlier, [])[0])
    x = torch.randn(5, tensors["shared.weight"].shape[1], generator=torch.Generator().manual_seed(0)).bfloat16()
    for stored, rounds in ((today, True), (earlier, False), (replayed, False)):
        for settings in (replay(stored, [])[0], as_begun(compose(["model=self_forcing"]), stored)):
            config = settings.model.text_encoder | {"path": str(path), "device": "cpu", "keep_loaded": True}
            encoder = instantiate(config | {"cache_dir": None})
            encoder.encode([PROMPT], 512)
            linear = next(one for one in encoder._model._model.modules() if isinstance(one, t5.MappedLinear))
            unrounded = (x.float() @ linear.entry.read(torch.float32).T).bfloat16()
            assert torch.equal(linear(x), unrounded) != rounds


@pytest.mark.parametrize(
    ("dtype", "host", "holds"), [("bfloat16", 1e9, True), ("bfloat16", 1e3, False), ("float32", 1e9, False)]
)
def test_a_kept_encoder_holds_what_is_planned(root, monkeypatch, dtype, host, holds):
    monkeypatch.setattr(text, "host_memory_bytes", lambda: host)
    settings = compose(["model=self_forcing", f"model.root={quoted(root)}", f"model.text_encoder.dtype={dtype}"])
    encoder = UMT5Encoder(str(root), dtype=dtype, keep_loaded=True)
    encoder.encode([PROMPT], 512)
    assert bool(held_bytes(encoder)) == holds
    assert UMT5Encoder.footprint(settings).kept == pytest.approx(held_bytes(encoder), rel=0.02)


@pytest.mark.parametrize(("host", "held"), [(24e9, 9.26e9), (16e9, 0)])
def test_plan_counts_the_released_encoder_only_in_a_session_on_a_large_host(monkeypatch, host, held):
    monkeypatch.setattr(text, "host_memory_bytes", lambda: host)
    settings = compose(["model=longlive"])
    call = job_for(settings)
    session, unread = replace(call, steerable=True), replace(call, steerable=True, encodes_text=False)
    of_call, of_session, without = (estimate_memory(job, count_work(job)).host for job in (call, session, unread))
    assert of_call <= without
    assert of_session - without == pytest.approx(held, rel=0.001)
