"""MAGI-1's text stage: T5."""

import zipfile
from functools import cached_property
from pathlib import Path
from typing import Any

from inference.checkpoint.files import TensorFiles, read_json, shard_names
from inference.checkpoint.text import CachedEncoder
from inference.core.settings import Settings
from inference.errors import require
from inference.families.magi.files import remote_t5, t5_folder
from inference.support.remote import Remote

T5_XXL_PARAMETERS = 4_762_310_656


class T5Encoder(CachedEncoder):
    """T5 v1.1's encoder, loaded only while a prompt that is not cached needs it. `path` is its folder or the parent."""

    model_class = "T5EncoderModel"
    released_parameters = T5_XXL_PARAMETERS

    @staticmethod
    def remote_files(settings: Settings) -> list[Remote]:
        return remote_t5(settings.model.text_encoder["path"])

    @staticmethod
    def locate(path: str) -> Path:
        return t5_folder(path)

    def check_files(self) -> None:
        folder = self.folder
        read_json(folder / "config.json")
        require((folder / "spiece.model").is_file(), f"{folder / 'spiece.model'} is missing. Download it again.")
        index = folder / "pytorch_model.bin.index.json"
        if any(folder.glob("model*.safetensors")) or not index.exists():
            TensorFiles(folder)
            return
        for shard in shard_names(index):
            require(
                zipfile.is_zipfile(folder / shard),
                f"{folder / shard} is missing or truncated. Download it again.",
            )

    @cached_property
    def tokenizer(self) -> Any:
        from transformers import T5Tokenizer

        return T5Tokenizer.from_pretrained(self.folder)
