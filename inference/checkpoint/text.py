"""What the families' T5 encoders share: one is loaded only while a prompt that is not in the cache needs it."""

import gc
import hashlib
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from inference.checkpoint.cache import cached
from inference.checkpoint.files import read_json
from inference.checkpoint.locate import is_remote
from inference.core.settings import DTYPES, Settings
from inference.errors import MagiflowWarning, require, require_choice

REMEMBERED_PROMPTS = 256


class CachedEncoder:
    """A `TextEncoder` around one of transformers' encoders. Local files are checked at once.

    Prompts' rows are kept in memory and under `cache_dir`. The weights are freed after each call, unless
    `keep_loaded`. A family gives the two class variables, `locate`, `check_files` and `tokenizer`.
    """

    model_class: ClassVar[str]
    """Its name in transformers."""
    released_parameters: ClassVar[int]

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
        self._folder: Path | None = None
        self._remembered: dict[tuple[int, ...], Tensor] = {}
        self._encoding, self._counting = threading.Lock(), threading.Lock()
        self._keepers = 0
        if not is_remote(path):
            self.check_files()

    @staticmethod
    def locate(path: str) -> Path:
        """The folder with the encoder's config.json and weights, downloaded if need be."""
        raise NotImplementedError

    def check_files(self) -> None:
        raise NotImplementedError

    @property
    def tokenizer(self) -> Any:
        raise NotImplementedError

    @property
    def folder(self) -> Path:
        self._folder = self._folder or self.locate(self.path)
        return self._folder

    @classmethod
    def stays_mapped(cls, settings: Settings) -> bool:
        """The releases' files are fp32, and a local config.json tells if its own are not."""
        path = settings.model.text_encoder["path"]
        config = {} if is_remote(path) else read_json(cls.locate(path) / "config.json")
        stored = config.get("dtype") or config.get("torch_dtype") or "float32"
        return bool(settings.model.text_encoder.get("dtype", "float32") == stored)

    @classmethod
    def footprint(cls, settings: Settings) -> int:
        """The released encoder is assumed for one that is not local."""
        path, dtype = settings.model.text_encoder["path"], settings.model.text_encoder.get("dtype", "float32")
        require_choice("model.text_encoder.dtype", dtype, DTYPES)
        parameters = cls.released_parameters
        if not is_remote(path):
            config = read_json(cls.locate(path) / "config.json")
            mlp = config["d_ff"] * (3 if config.get("feed_forward_proj", "").startswith("gated") else 2)
            layer = 4 * config["num_heads"] * config["d_kv"] + mlp + 2
            parameters = config["d_model"] * (config["vocab_size"] + config["num_layers"] * layer)
        return int(parameters * getattr(torch, dtype).itemsize)

    def _tokens(self, prompt: str, limit: int) -> tuple[int, ...]:
        *words, end = self.tokenizer(prompt, verbose=False).input_ids
        if (unknown := self.tokenizer.unk_token_id) in words:
            lost = [word for word in dict.fromkeys(prompt.split()) if unknown in self.tokenizer(word).input_ids]
            message = f"The text encoder cannot read {' '.join(lost)[:200]}, so the model does not get it. Use English."
            warnings.warn(message, MagiflowWarning, stacklevel=2)
        if len(words) >= limit:
            message = f"The prompt has {len(words) + 1} tokens, and only the first {limit} are read. Shorten it."
            warnings.warn(message, MagiflowWarning, stacklevel=2)
        return (*words[: limit - 1], end)

    def _load(self) -> Any:
        import transformers
        from transformers.utils import logging

        self.check_files()
        shows_progress = logging.is_progress_bar_enabled()
        logging.disable_progress_bar()
        model = getattr(transformers, self.model_class)
        loaded = model.from_pretrained(self.folder, dtype=self.dtype, device_map=self.device)
        if shows_progress:
            logging.enable_progress_bar()
        return loaded

    @torch.no_grad()
    def _run(self, tokens: tuple[int, ...]) -> Tensor:
        if self._model is None:
            self._model = self._load()
        return self._model(torch.tensor([tokens], device=self.device)).last_hidden_state[0].float().cpu()

    def _from_disk(self, tokens: tuple[int, ...]) -> Tensor:
        if self.cache_dir is None:
            return self._run(tokens)
        files = sorted((str(f.resolve()), f.stat().st_size, f.stat().st_mtime_ns) for f in self.folder.iterdir())
        name = hashlib.sha256(repr((files, self.dtype, tokens)).encode()).hexdigest()
        path = Path(self.cache_dir).expanduser() / "prompts-v2" / f"{name}.safetensors"
        return cached(path, lambda: {"rows": self._run(tokens)})["rows"]

    def _rows(self, tokens: tuple[int, ...]) -> Tensor:
        """Return a prompt's rows, and forget the least recently used prompt if too many are remembered."""
        rows = self._remembered.pop(tokens, None)
        if rows is None:
            rows = self._from_disk(tokens)
        self._remembered[tokens] = rows
        if len(self._remembered) > REMEMBERED_PROMPTS:
            del self._remembered[next(iter(self._remembered))]
        return rows

    @contextmanager
    def kept_loaded(self) -> Iterator[None]:
        """Keep a model that gets loaded until the last such context closes, in any thread. Entering loads nothing."""
        with self._counting:
            self._keepers += 1
        try:
            yield
        finally:
            with self._counting:
                self._keepers -= 1
                frees = self._keepers == 0 and self._model is not None and not self.keep_loaded
                if frees:
                    self._model = None
            if frees:
                gc.collect()
                torch.cuda.empty_cache()

    def encode(self, prompts: Sequence[str], max_tokens: int) -> list[Tensor]:
        """Return each prompt's rows. Threads take turns."""
        with self.kept_loaded(), self._encoding:
            tokenized = [self._tokens(prompt, max_tokens) for prompt in prompts]
            return [self._rows(tokens) for tokens in tokenized]
