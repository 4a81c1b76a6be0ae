"""`denoiser=torch`: from settings to a DiT that is ready to run, or to a quantised checkpoint."""

from pathlib import Path

import torch
from torch import Tensor

from inference.checkpoint.reader import DitReader, Packer
from inference.config.compose import instantiate, target_of
from inference.core.dit import LayeredDiT
from inference.core.layout import LinearSpec
from inference.core.run import Denoiser
from inference.core.settings import Settings
from inference.engine.compiling import Fusion, fuse_dit, keep_kernels
from inference.engine.observing import calibrate
from inference.engine.offloading import stream_layers
from inference.errors import require
from inference.quant.formats import format_for
from inference.quant.scheme import Scheme
from inference.quant.stored import stored_format, write_checkpoint


def open_dit(settings: Settings) -> DitReader:
    family = settings.family
    files, layout = family.open_weights(), family.layout
    assert layout is not None
    return DitReader(files, layout, getattr(torch, settings.model.dtype), stored_format(files, settings))


def _packer(reader: DitReader, scheme: Scheme, settings: Settings, device: torch.device) -> Packer:
    statistics = calibrate(reader, settings, device)

    def pack(fused: list[LinearSpec]) -> list[dict[str, Tensor]]:
        return scheme.quantise(fused, reader.weight(fused, device), statistics[fused[0].module].to(device))

    return pack


def weights_device(settings: Settings, device: torch.device) -> torch.device:
    """Where the DiT's weights are loaded."""
    return torch.device("cpu") if settings.offload else device


def prepare(dit: LayeredDiT, settings: Settings, device: torch.device) -> LayeredDiT:
    """Apply `attention`, `offload` and `compile=true`. Each call settles `compile=auto` for itself."""
    dit.attention = instantiate(settings.attention)
    if settings.compile is True:
        keep_kernels(settings.cache_dir)
        fuse_dit(dit, Fusion(strict=True))
    if settings.offload:
        stream_layers(dit, device)
    return dit


def reads_checkpoint(settings: Settings) -> bool:
    """Whether the denoiser is loaded here, from the family's files."""
    return target_of(settings.denoiser) is torch_denoiser and settings.family.layout is not None


def torch_denoiser(settings: Settings, device: torch.device) -> Denoiser:
    """Unquantised weights are quantised as they load, if `quant` asks for it."""
    if settings.family.layout is None:
        return settings.family.denoiser(device)
    scheme = format_for(settings)
    reader = open_dit(settings)
    pack = _packer(reader, scheme, settings, device) if scheme and not reader.stored else None
    return prepare(reader.load(weights_device(settings, device), scheme, pack), settings, device)


def save_quantised(settings: Settings, device: torch.device, output: Path) -> int:
    """Write what `torch_denoiser` would hold into the folder `output`. Returns its bytes."""
    scheme = format_for(settings)
    assert scheme is not None
    reader = open_dit(settings)
    require(not reader.stored, f"{reader.files.folder} is quantised already. Set model.weights to unquantised weights.")
    return write_checkpoint(output, reader, scheme, _packer(reader, scheme, settings, device), settings)
