"""Wan's text stage: umT5, in the folders of a diffusers pipeline."""

from functools import cached_property
from pathlib import Path
from typing import Any

from inference.checkpoint.files import TensorFiles, read_json
from inference.checkpoint.text import CachedEncoder
from inference.core.settings import Settings
from inference.errors import require
from inference.families.wan.files import remote_text, text_folder, tokenizer_folder
from inference.support.remote import HubFiles


class UMT5Encoder(CachedEncoder):
    """umT5's encoder. `path` has `text_encoder/` and `tokenizer/`, or the files of both."""

    model_class = "UMT5EncoderModel"
    released_parameters = 5_680_910_336

    @staticmethod
    def remote_files(settings: Settings) -> list[HubFiles]:
        return remote_text(settings.model.text_encoder["path"])

    @staticmethod
    def locate(path: str) -> Path:
        return text_folder(path)

    def check_files(self) -> None:
        kind, tokenizer = read_json(self.folder / "config.json").get("model_type"), tokenizer_folder(self.folder)
        require(
            kind == "umt5",
            f"{self.folder} holds a model of type {kind}, not umt5. "
            "Set model.text_encoder.path to a copy of Wan2.1-T2V-1.3B-Diffusers.",
        )
        require(
            (tokenizer / "tokenizer.json").is_file() or (tokenizer / "spiece.model").is_file(),
            f"{tokenizer} has no tokenizer.json or spiece.model. Download tokenizer/ again.",
        )
        TensorFiles(self.folder)

    @cached_property
    def tokenizer(self) -> Any:
        from transformers import T5Tokenizer

        return T5Tokenizer.from_pretrained(tokenizer_folder(self.folder))
