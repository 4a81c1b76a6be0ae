"""The base of the families' T5 encoders. One is loaded only while a prompt that is not in the cache needs it."""

import gc
import hashlib
import math
import os
import threading
import unicodedata
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from inference.checkpoint.cache import cached
from inference.checkpoint.containers import read_header
from inference.checkpoint.downloaded import downloaded_path
from inference.checkpoint.entries import EntrySource, file_version
from inference.checkpoint.files import read_config
from inference.checkpoint.locate import is_remote
from inference.checkpoint.t5 import LOOKED_UP, LoadedT5, check_encoder, encoder_entries, encoder_tensors
from inference.core.components import TextEncoder, TextFootprint
from inference.core.settings import Settings, require_dtype
from inference.errors import InputError, require, warn_if
from inference.support.host_memory import host_memory_bytes

CACHED_PROMPTS, CACHED_BYTES = 1024, 2 * 10**9
"""The limits of the cache on disk."""
CACHE_FOLDER = "prompts-v2"
"""Rows in prompts-v1 are not read, because transformers 5.0 to 5.2 made them with a random embedding."""
XXL_LAYER_PARAMETERS = 4_630_708_224
"""The parameters in the layers of either released encoder. The two differ in their embeddings."""
HOST_SHARE = 0.45
"""An encoder holds its layers only if they fit in this share of host memory, as the released ones do in 21 GB."""
WARM_UP_TOKENS = 16
SAVED_NAMES = ("model.safetensors.index.json", "model.safetensors", "pytorch_model.bin.index.json", "pytorch_model.bin")


def _trim(folder: Path, spared: int) -> None:
    """Delete the least recently used prompts that are over the cache's limits, but never the `spared` newest."""
    with suppress(OSError):  # the folder may be read-only, or another process may be trimming it
        files = [(file.stat(), file) for file in folder.glob("*.safetensors")]
        total = 0
        for count, (stat, file) in enumerate(sorted(files, key=lambda pair: -pair[0].st_mtime_ns), start=1):
            total += stat.st_size
            if count > spared and (count > CACHED_PROMPTS or total > CACHED_BYTES):
                file.unlink()


class CachedEncoder(TextEncoder):
    """A `TextEncoder` around one of transformers' encoders. Local files are checked at once.

    Prompts' rows are kept under `cache_dir`. The model is freed after each call, unless `keep_loaded`
    is set or a `kept_loaded` context is open. On a CPU, only a model that is kept holds its weights in memory. A family
    gives the two class variables, `locate`, `check_files` and `tokenizer`.
    """

    model_class: ClassVar[str]
    """The model's class name in transformers."""
    released_parameters: ClassVar[int]

    def __init__(
        self,
        path: str,
        device: str = "cpu",
        dtype: str = "float32",
        keep_loaded: bool = False,
        cache_dir: str | None = None,
        rounds_weights: bool = True,
    ) -> None:
        """`rounds_weights` is false only for the files of earlier releases, in which a CPU multiplied in fp32."""
        require_dtype("model.text_encoder.dtype", dtype)
        require(
            device == "cpu" or (device.startswith("cuda") and torch.cuda.is_available()),
            f"model.text_encoder.device={device} is not available. Use cpu.",
        )
        if device == "cuda":  # each thread has its own current card, and only this one's has been set by the pipeline
            device = f"cuda:{torch.cuda.current_device()}"
        self.path, self.device, self.dtype = path, device, dtype
        self.keep_loaded, self.cache_dir, self.rounds_weights = keep_loaded, cache_dir, rounds_weights
        self._model: LoadedT5 | None = None
        self._encoding, self._counting = threading.Lock(), threading.Lock()
        self._keepers: list[bool] = []
        """This list has a flag for each open context that keeps the model: true if it outlasts one call."""
        if not is_remote(path):
            self.check_files()

    @staticmethod
    def locate(location: str) -> Path:
        """Return the encoder's folder or single file, which is downloaded if need be."""
        raise NotImplementedError

    def check_files(self) -> None:
        """Refuse files that are damaged, or that lack a tensor. A family adds the check of its tokenizer."""
        _ = self.opened

    @property
    def tokenizer(self) -> Any:
        raise NotImplementedError

    @cached_property
    def folder(self) -> Path:
        return self.locate(self.path)

    @classmethod
    def read_files(cls, folder: Path) -> tuple[dict[str, Any], EntrySource]:
        """Return the config and the tensors at a place that `locate` gave, under transformers' names."""
        config = read_config(folder / "config.json")
        files = [folder / name for name in SAVED_NAMES if (folder / name).exists()]
        require(files, f"{folder / 'model.safetensors'} is missing. Check the folder, or download it again.")
        header = read_header(files[0])
        return config, EntrySource(folder, header.paths, encoder_entries(header.entries))

    @cached_property
    def opened(self) -> tuple[dict[str, Any], EntrySource]:
        """The config and the tensors, whose names and shapes have been checked. The headers are read only once."""
        config, tensors = self.read_files(self.folder)
        check_encoder(config, tensors)
        return config, tensors

    @classmethod
    def _footprint(cls, path: str, dtype: str) -> TextFootprint:
        """Without a local config.json the sizes are the release's. A single call never copies the weights whole."""
        require_dtype("model.text_encoder.dtype", dtype)
        whole, layers, itemsize = cls.released_parameters, XXL_LAYER_PARAMETERS, getattr(torch, dtype).itemsize
        if not is_remote(path) and (folder := cls.locate(path)).is_dir():
            specs = encoder_tensors(read_config(folder / "config.json"), folder)
            whole = sum(math.prod(spec.shape) for spec in specs)
            layers = sum(math.prod(spec.shape) for spec in specs if not spec.name.endswith(LOOKED_UP))
        # A copy in fp32 would be no quicker than the files.
        holds_layers = dtype != "float32" and layers * itemsize <= HOST_SHARE * host_memory_bytes()
        return TextFootprint(whole * itemsize, stays_mapped=True, kept=layers * itemsize if holds_layers else 0)

    @classmethod
    def footprint(cls, settings: Settings) -> TextFootprint:
        config = settings.model.text_encoder
        return cls._footprint(config["path"], config.get("dtype", "float32"))

    @classmethod
    def token_limit(cls, settings: Settings) -> int:
        """Return how many of a prompt's tokens reach the model."""
        return settings.geometry.text_rows

    def _ids(self, text: str) -> list[int]:
        return list(self.tokenizer(text, verbose=False).input_ids)

    def _unreadable(self, prompt: str) -> list[str]:
        """Return the words in which the tokenizer meets a character that it lacks."""
        return [word for word in dict.fromkeys(prompt.split()) if self.tokenizer.unk_token_id in self._ids(word)]

    def check_prompt(self, prompt: str, settings: Settings) -> None:
        """Refuse a prompt that is too long, or has words in a script that the tokenizer lacks.

        An encoder that has yet to be downloaded passes every prompt, so ask again once its files are here.
        """
        if is_remote(self.path) and not all(map(downloaded_path, self.remote_files(settings))):
            return
        ids, limit = self._ids(prompt), self.token_limit(settings)
        if len(ids) > limit:
            fits = bisect_right(range(len(prompt)), limit, key=lambda end: len(self._ids(prompt[:end]))) - 1
            raise InputError(
                f"The prompt {prompt[:40]!r} has {len(ids)} tokens, and {settings.model.name} reads {limit}. "
                f"Cut {len(ids) - limit} tokens, which is about its last {len(prompt) - fits} characters, "
                "or set truncate_prompt=true to drop its end."
            )
        if self.tokenizer.unk_token_id in ids:
            # A lost accent or symbol leaves the meaning, so `encode` only warns of it.
            letters = {char for char in prompt if char.isalpha() and "LATIN" not in unicodedata.name(char, "")}
            foreign = set(self._unreadable(" ".join(letters)))
            lost = [word for word in self._unreadable(prompt) if foreign & set(word)]
            require(
                not lost,
                f"The text encoder cannot read {' '.join(lost)[:200]}. "
                "Write it in English, or set truncate_prompt=true to go on without it.",
            )

    def _tokens(self, prompt: str, limit: int) -> tuple[int, ...]:
        *words, end = self._ids(prompt)
        if self.tokenizer.unk_token_id in words:
            lost = " ".join(self._unreadable(prompt))
            warn_if(lost, f"The text encoder cannot read {lost[:200]}, so the model does not get all of it.")
        warn_if(len(words) >= limit, f"The prompt has {len(words) + 1} tokens, and only the first {limit} are read.")
        return (*words[: limit - 1], end)

    def _run(self, tokens: tuple[int, ...]) -> Tensor:
        if self._model is None:
            self.check_files()
            dtype = getattr(torch, self.dtype)
            self._model = LoadedT5(self.model_class, *self.opened, self.device, dtype, self.rounds_weights)
        is_kept = self.keep_loaded or any(self._keepers)
        if is_kept and self.device == "cpu" and self.rounds_weights and self._footprint(self.path, self.dtype).kept:
            self._model.hold()
        return self._model(tokens)

    def _from_disk(self, tokens: tuple[int, ...]) -> Tensor:
        if self.cache_dir is None:
            return self._run(tokens)
        files = [self.folder] if self.folder.is_file() else self.folder.iterdir()
        versions = sorted((str(file.resolve()), file_version(file)) for file in files)
        arithmetic = self.dtype, self.device.partition(":")[0], self.rounds_weights
        name = hashlib.sha256(repr((versions, arithmetic, tokens)).encode()).hexdigest()
        path = Path(self.cache_dir).expanduser() / CACHE_FOLDER / f"{name}.safetensors"
        with suppress(OSError):  # so that its time is that of its last use
            os.utime(path)
        return cached(path, lambda: {"rows": self._run(tokens)})["rows"]

    def kept_loaded(self) -> AbstractContextManager[None]:
        """Keep a model that gets loaded until the last such context closes, in any thread. Entering loads nothing."""
        return self._kept(outlasts_call=True)

    @contextmanager
    def _kept(self, outlasts_call: bool) -> Iterator[None]:
        with self._counting:
            self._keepers.append(outlasts_call)
        try:
            yield
        finally:
            with self._counting:
                self._keepers.remove(outlasts_call)
                frees = not self._keepers and self._model is not None and not self.keep_loaded
                if frees:
                    self._model = None
            if frees:
                gc.collect()
                torch.cuda.empty_cache()

    def warm_up(self) -> None:
        """Load the tokenizer and the model, and run them once, whatever the cache holds."""
        with self._kept(outlasts_call=False), self._encoding:
            self._run(tuple(self._ids("")) * WARM_UP_TOKENS)

    def encode(self, prompts: Sequence[str], max_tokens: int) -> list[Tensor]:
        """Return each prompt's rows. Threads take turns."""
        with self._kept(outlasts_call=False), self._encoding:
            tokenized = [self._tokens(prompt, max_tokens) for prompt in prompts]
            rows = [self._from_disk(tokens) for tokens in tokenized]
            if self.cache_dir is not None and self._model is not None:  # without a model, nothing has been added
                # All of this call's are spared, since a sweep's workers are about to read them.
                _trim(Path(self.cache_dir).expanduser() / CACHE_FOLDER, spared=len(prompts))
            return rows
