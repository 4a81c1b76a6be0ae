"""The three stages, built from settings and kept for as long as their settings do not change."""

import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from inference.checkpoint.reader import DitReader
from inference.config.compose import instantiate
from inference.core.components import Denoiser, TextEncoder, VideoCodec, adapt
from inference.core.settings import Settings
from inference.engine.loading import configure, load_dit, reads_checkpoint


class StageCache:
    """Holds the latest of each stage. Pipelines and threads that share a cache never load an unchanged stage again."""

    def __init__(self) -> None:
        self._latest: dict[str, tuple[object, Any]] = {}
        self._building = threading.RLock()

    def get(self, name: str, key: object, build: Callable[[], Any]) -> Any:
        """Return what was last built under this name, or build it anew if its key has changed."""
        with self._building:
            if name not in self._latest or self._latest[name][0] != key:
                self._latest.pop(name, None)  # first, so that two are never held
                self._latest[name] = key, build()
            return self._latest[name][1]

    def coder(self, stage: str, settings: Settings) -> Any:
        """Return the "text_encoder" or the "vae"."""
        config = settings.coder(stage)
        return self.get(stage, config, lambda: instantiate(config))

    def text_encoder(self, settings: Settings) -> TextEncoder:
        return self.coder("text_encoder", settings)

    def vae(self, settings: Settings) -> VideoCodec:
        return self.coder("vae", settings)

    def denoiser(self, settings: Settings, device: torch.device, checkpoint: Callable[[], DitReader]) -> Denoiser:
        """Return the denoiser. Settings that differ only in `attention` or `compile` share the DiT's weights."""
        calibrated_for = None if settings.quant["scheme"] == "none" else asdict(settings.model)
        weights = settings.weights_identity, settings.denoiser, settings.quant, calibrated_for, settings.offload, device

        def build() -> Denoiser:
            if not reads_checkpoint(settings):
                self._latest.pop("dit", None)
                return instantiate(settings.denoiser, settings=settings, device=device)
            dit = self.get("dit", weights, lambda: load_dit(checkpoint(), settings, device))
            return configure(dit, settings)

        return self.get("denoiser", (weights, settings.attention, settings.compile), build)


class Encoded(TextEncoder):
    """A text encoder that has run once for all of `prompts`, and is not run again for them."""

    def __init__(self, encoder: TextEncoder, prompts: Sequence[str], max_tokens: int) -> None:
        distinct = list(dict.fromkeys(prompts))
        self._encoder = adapt(encoder, TextEncoder)
        self._rows = dict(zip(distinct, encoder.encode(distinct, max_tokens), strict=True))

    def encode(self, prompts: Sequence[str], max_tokens: int) -> list[Tensor]:
        if self._rows.keys() >= set(prompts):
            return [self._rows[prompt] for prompt in prompts]
        return self._encoder.encode(prompts, max_tokens)

    def kept_loaded(self) -> AbstractContextManager[None]:
        return self._encoder.kept_loaded()
