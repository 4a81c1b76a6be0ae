"""A small tokenizer and T5. The T5 keeps its random weights: the DiT learns to read them."""

import json
import string
from collections.abc import Iterable
from pathlib import Path

import torch
import transformers
from sentencepiece import sentencepiece_model_pb2 as spm

WIDTH = 64


def write_text_encoder(folder: Path, captions: Iterable[str], model_class: str = "T5EncoderModel") -> None:
    """Write a tokenizer of the captions' words, and an encoder of that class in transformers."""
    words = sorted({word for caption in captions for word in caption.split()})
    model = spm.ModelProto()  # type: ignore[attr-defined]  # protobuf makes its classes at import
    model.trainer_spec.pad_id, model.trainer_spec.eos_id, model.trainer_spec.unk_id = 0, 1, 2
    model.trainer_spec.bos_id = -1
    model.normalizer_spec.name = "identity"
    kinds = model.SentencePiece
    for piece, kind in (("<pad>", kinds.CONTROL), ("</s>", kinds.CONTROL), ("<unk>", kinds.UNKNOWN)):
        model.pieces.add(piece=piece, score=0, type=kind)
    for word in words:
        model.pieces.add(piece="▁" + word, score=-1)
    for character in "▁.," + string.ascii_lowercase:
        model.pieces.add(piece=character, score=-10)

    torch.manual_seed(0)
    config = {"d_model": WIDTH, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 4, "dropout_rate": 0.0}
    architecture = getattr(transformers, model_class)
    encoder = architecture(architecture.config_class.from_dict({"vocab_size": len(model.pieces), **config}))
    for name, parameter in encoder.named_parameters():
        if name.endswith("SelfAttention.o.weight"):
            parameter.data *= 0.1  # a word's row then barely depends on how the prompt is phrased
    encoder.save_pretrained(folder)
    (folder / "spiece.model").write_bytes(model.SerializeToString())
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "T5Tokenizer", "extra_ids": 0}))
