"""How a loaded DiT is run: its attention back end."""

import torch

from inference.config.compose import instantiate
from inference.config.settings import Settings
from inference.model.dit import MagiDiT


def weights_device(settings: Settings, device: torch.device) -> torch.device:
    """Where the DiT's weights are loaded."""
    return device


def prepare(dit: MagiDiT, settings: Settings, device: torch.device) -> MagiDiT:
    dit.attention = instantiate(settings.attention)
    return dit
