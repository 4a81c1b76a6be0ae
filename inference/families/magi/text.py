"""The text stage: T5, loaded only while a prompt that is not in the cache needs it."""

import gc
import hashlib
import warnings
import zipfile
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from inference.checkpoint.cache import cached
from inference.checkpoint.files import TensorFiles, read_json, shard_names
from inference.checkpoint.locate import is_remote
from inference.core.remote import Remote
from inference.core.settings import DTYPES, Settings
from inference.errors import MagiflowWarning, require, require_choice
from inference.families.magi.files import remote_t5, t5_folder

REMEMBERED_PROMPTS = 256
T5_XXL_PARAMETERS = 4_762_310_656


def _check_files(folder: Path) -> None:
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


class T5Encoder:
    def __init__(
        self,
        path: str,
        device: str = "cpu",
        dtype: str = "float32",
        keep_loaded: bool = False,
        cache_dir: str | None = None,
    ) -> None:
        require_choice("model.text_encoder.dtype", dtype, DTYPES)
        require(
            device == "cpu" or (device.startswith("cuda") and torch.cuda.is_available()),
            f"model.text_encoder.device={device} is not available. Use cpu.",
        )
        self.path, self.device, self.dtype = path, device, dtype
        self.keep_loaded, self.cache_dir = keep_loaded, cache_dir
        self._model: Any = None
        self._remembered: dict[tuple[int, ...], Tensor] = {}
        if not is_remote(path):
            _check_files(self.folder)

    @staticmethod
    def remote_files(settings: Settings) -> list[Remote]:
        return remote_t5(settings.model.text_encoder["path"])

    def check_files(self) -> None:
        _check_files(self.folder)

    @staticmethod
    def stays_mapped(settings: Settings) -> bool:
        """The release's files are fp32."""
        return bool(settings.model.text_encoder.get("dtype", "float32") == "float32")

    @staticmethod
    def footprint(settings: Settings) -> int:
        """T5-XXL is assumed for a T5 that is not local."""
        path, dtype = settings.model.text_encoder["path"], settings.model.text_encoder.get("dtype", "float32")
        require_choice("model.text_encoder.dtype", dtype, DTYPES)
        parameters = T5_XXL_PARAMETERS
        if not is_remote(path):
            config = read_json(t5_folder(path) / "config.json")
            mlp = config["d_ff"] * (3 if config.get("feed_forward_proj", "").startswith("gated") else 2)
            layer = 4 * config["num_heads"] * config["d_kv"] + mlp + 2
            parameters = config["d_model"] * (config["vocab_size"] + config["num_layers"] * layer)
        return int(parameters * getattr(torch, dtype).itemsize)

    @cached_property
    def folder(self) -> Path:
        return t5_folder(self.path)

    @cached_property
    def tokenizer(self) -> Any:
        from transformers import T5Tokenizer

        return T5Tokenizer.from_pretrained(self.folder)

    def _tokens(self, prompt: str, limit: int) -> tuple[int, ...]:
        *words, end = self.tokenizer(prompt, verbose=False).input_ids
        if (unknown := self.tokenizer.unk_token_id) in words:
            lost = [word for word in dict.fromkeys(prompt.split()) if unknown in self.tokenizer(word).input_ids]
            message = (
                f"The text encoder cannot read {' '.join(lost)[:200]}, and the model gets none of it. Use English."
            )
            warnings.warn(message, MagiflowWarning, stacklevel=2)
        if len(words) >= limit:
            message = f"The prompt has {len(words) + 1} tokens, and only the first {limit} are read. Shorten it."
            warnings.warn(message, MagiflowWarning, stacklevel=2)
        return (*words[: limit - 1], end)

    @torch.no_grad()
    def _run(self, tokens: tuple[int, ...]) -> Tensor:
        if self._model is None:
            from transformers import T5EncoderModel
            from transformers.utils import logging

            _check_files(self.folder)
            shows_progress = logging.is_progress_bar_enabled()
            logging.disable_progress_bar()
            self._model = T5EncoderModel.from_pretrained(self.folder, dtype=self.dtype, device_map=self.device)
            if shows_progress:
                logging.enable_progress_bar()
        return self._model(torch.tensor([tokens], device=self.device)).last_hidden_state[0].float().cpu()

    def _from_disk(self, tokens: tuple[int, ...]) -> Tensor:
        if self.cache_dir is None:
            return self._run(tokens)
        files = sorted((str(f.resolve()), f.stat().st_size, f.stat().st_mtime_ns) for f in self.folder.iterdir())
        name = hashlib.sha256(repr((files, self.dtype, tokens)).encode()).hexdigest()
        path = Path(self.cache_dir).expanduser() / "prompts-v1" / f"{name}.safetensors"
        return cached(path, lambda: {"rows": self._run(tokens)})["rows"]

    def encode(self, prompts: Sequence[str], max_tokens: int) -> list[Tensor]:
        encoded = []
        for tokens in [self._tokens(prompt, max_tokens) for prompt in prompts]:
            if tokens not in self._remembered:
                self._remembered[tokens] = self._from_disk(tokens)
            encoded.append(self._remembered[tokens])
        self._remembered = dict(list(self._remembered.items())[-REMEMBERED_PROMPTS:])
        if self._model is not None and not self.keep_loaded:
            self._model = None
            gc.collect()
            torch.cuda.empty_cache()
        return encoded
