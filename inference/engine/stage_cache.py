"""The three stages, built from settings and kept for as long as their settings do not change."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from inference.config.compose import instantiate
from inference.core.coders import TextEncoder, VideoCodec
from inference.core.run import Denoiser
from inference.core.settings import Settings
from inference.engine.identity import fingerprint
from inference.engine.loading import reads_checkpoint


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
        config = settings.coder("vae")
        return self._get("vae", (config, settings.compile is True), lambda: instantiate(config))

    def denoiser(self, settings: Settings, device: torch.device) -> Denoiser:
        running = settings.denoiser, settings.quant, settings.attention, settings.compile, settings.offload
        calibrated = None if settings.quant["scheme"] == "none" else asdict(settings.model)
        return self._get(
            "denoiser",
            (settings.weights_identity, running, calibrated, device),
            lambda: instantiate(settings.denoiser, settings=settings, device=device),
        )

    def fingerprint(self, stage: str, settings: Settings) -> str | None:
        """Of the files that a stage is read from, if it tells: a text encoder or VAE does so with its `folder`."""

        def files() -> list[Path]:
            if stage != "denoiser":
                return [*filter(None, [getattr(getattr(self, stage)(settings), "folder", None)])]
            if reads_checkpoint(settings):
                return settings.family.open_weights().paths
            return [path for path in [Path(str(settings.denoiser.get("path"))).expanduser()] if path.exists()]

        key = (settings.weights_identity, settings.denoiser) if stage == "denoiser" else settings.coder(stage)
        return self._get(f"{stage}'s files", key, lambda: fingerprint(paths) if (paths := files()) else None)


class Encoded:
    """A text encoder that has run once for all of `prompts`, and is not run again for them."""

    def __init__(self, encoder: TextEncoder, prompts: Sequence[str], max_tokens: int) -> None:
        distinct = list(dict.fromkeys(prompts))
        self._encoder, self._rows = encoder, dict(zip(distinct, encoder.encode(distinct, max_tokens), strict=True))

    def encode(self, prompts: Sequence[str], max_tokens: int) -> list[Tensor]:
        is_known = self._rows.keys() >= set(prompts)
        return [self._rows[prompt] for prompt in prompts] if is_known else self._encoder.encode(prompts, max_tokens)
