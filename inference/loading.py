"""`denoiser=torch`: from settings to a DiT that is ready to run."""

import torch

from inference.checkpoint.dit import load_dit
from inference.checkpoint.files import TensorFiles
from inference.checkpoint.locate import dit_folder
from inference.config.settings import Settings
from inference.model.dit import MagiDiT
from inference.quant.fp8 import Fp8Format
from inference.running import prepare, weights_device


def torch_denoiser(settings: Settings, device: torch.device) -> MagiDiT:
    model = settings.model
    files = TensorFiles(dit_folder(model.weights, model.weights_folder))
    dit = load_dit(
        files,
        model.shape,
        getattr(torch, model.dtype),
        weights_device(settings, device),
        Fp8Format() if model.fp8 else None,
    )
    return prepare(dit, settings, device)
