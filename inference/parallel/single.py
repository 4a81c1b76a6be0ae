"""`parallel=none`, which is also the interface that other choices implement."""

import torch

from inference.config.settings import Settings
from inference.errors import InputError
from inference.model.run import Denoiser
from inference.model.stages import VideoCodec


class OneProcess:
    @property
    def rank(self) -> int:
        """Rank 0 shows progress and writes the video."""
        return 0

    @property
    def ranks(self) -> int:
        return 1

    def start(self, settings: Settings) -> torch.device:
        """Refuse what cannot work, and return this process's device."""
        if settings.device == "auto":
            return torch.device("cuda" if torch.cuda.is_available() else "cpu")
        try:
            device = torch.device(settings.device)
        except RuntimeError as error:
            raise InputError(f"device={settings.device} is not known. Use auto, cpu, cuda or cuda:N.") from error
        if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
            raise InputError(
                f"device={settings.device}, but PyTorch sees {torch.cuda.device_count()} GPUs. Use device=auto."
            )
        return device

    def share_denoiser(self, denoiser: Denoiser) -> Denoiser:
        return denoiser

    def share_vae(self, vae: VideoCodec) -> VideoCodec:
        return vae
