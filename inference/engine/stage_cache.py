"""The three stages, built from settings and kept for as long as their settings do not change."""

from collections.abc import Callable
from typing import Any

import torch

from inference.config.compose import instantiate
from inference.core.coders import TextEncoder, VideoCodec
from inference.core.run import Denoiser
from inference.core.settings import Settings


class StageCache:
    """Holds the latest of each stage. Pipelines that share one never load an unchanged stage again."""

    def __init__(self) -> None:
        self._latest: dict[str, tuple[object, Any]] = {}

    def _get(self, stage: str, key: object, build: Callable[[], Any]) -> Any:
        if stage not in self._latest or self._latest[stage][0] != key:
            self._latest.pop(stage, None)  # first, so that two are never held
            self._latest[stage] = key, build()
        return self._latest[stage][1]

    def text_encoder(self, settings: Settings) -> TextEncoder:
        return self._get("text_encoder", settings.model.text_encoder, lambda: instantiate(settings.model.text_encoder))

    def vae(self, settings: Settings) -> VideoCodec:
        return self._get("vae", settings.model.vae, lambda: instantiate(settings.model.vae))

    def denoiser(self, settings: Settings, device: torch.device) -> Denoiser:
        weights = settings.model.weights_identity
        running = settings.denoiser, settings.quant, settings.attention, settings.compile, settings.offload
        return self._get(
            "denoiser",
            (weights, running, device),
            lambda: instantiate(settings.denoiser, settings=settings, device=device),
        )
