"""`denoiser=torch`: from settings to a DiT that is ready to run, or to a quantised checkpoint."""

from pathlib import Path

import torch
from torch import Tensor

from inference.checkpoint.checksums import verify_checksums
from inference.checkpoint.reader import DitReader, Packer
from inference.config.compose import instantiate, target_of
from inference.config.placement import placed
from inference.core.denoiser import Denoiser
from inference.core.dit import LayeredDiT
from inference.core.layout import LinearSpec
from inference.core.settings import Settings
from inference.engine.compiling import Fusion, keep_kernels
from inference.engine.identity import fingerprint
from inference.engine.observing import calibrate
from inference.engine.offloading import stream_layers
from inference.errors import require
from inference.quant.formats import format_for
from inference.quant.scheme import Scheme
from inference.quant.stored import stored_format, write_checkpoint


def open_dit(settings: Settings) -> DitReader:
    """Open the DiT's checkpoint, which reads only its headers once its checksums are known to be right."""
    family = settings.family
    files, layout = family.open_weights(), family.layout
    assert layout is not None
    reader = DitReader(files, layout, getattr(torch, settings.model.dtype), stored_format(files, settings))
    verify_checksums(files.paths, settings.cache_dir)
    return reader


def _packer(reader: DitReader, scheme: Scheme, settings: Settings, device: torch.device) -> Packer:
    """Calibrate the model, and return a function that reads and quantises one module's fused linears."""
    statistics = calibrate(reader, placed(settings), device)

    def pack(fused: list[LinearSpec]) -> list[dict[str, Tensor]]:
        return scheme.quantise(fused, reader.weight(fused, device), statistics[fused[0].module].to(device))

    return pack


def weights_device(settings: Settings, device: torch.device) -> torch.device:
    """Return the device onto which the DiT's weights are loaded."""
    return torch.device("cpu") if settings.offload is True else device


def configure(dit: LayeredDiT, settings: Settings) -> LayeredDiT:
    """Return a view of the DiT under `attention` and `compile=true`. Each video settles `compile=auto` for itself."""
    runner = None
    if settings.compile is True:
        keep_kernels(settings.cache_dir)
        runner = Fusion(strict=True)
    return dit.configured(instantiate(settings.attention), runner)


def place(dit: LayeredDiT, settings: Settings, device: torch.device) -> LayeredDiT:
    """Apply `offload` to a DiT whose weights are on `weights_device`."""
    if settings.offload is True:
        stream_layers(dit, device)
    return dit


def load_dit(reader: DitReader, settings: Settings, device: torch.device) -> LayeredDiT:
    """Load the DiT's weights, and quantise them on the way if `quant` asks for it."""
    scheme = format_for(settings)
    pack = _packer(reader, scheme, settings, device) if scheme and not reader.stored else None
    dit = reader.load(weights_device(settings, device), scheme, pack)
    return place(dit, settings, device)


def reads_checkpoint(settings: Settings) -> bool:
    """Return whether the denoiser is loaded here, from the family's files."""
    return target_of(settings.denoiser) is torch_denoiser and settings.family.layout is not None


def torch_denoiser(settings: Settings, device: torch.device) -> Denoiser:
    """Return the family's own denoiser, ready to run. This is the `_target_` of `denoiser=torch`."""
    if settings.family.layout is None:
        return settings.family.denoiser(device)
    return configure(load_dit(open_dit(settings), settings, device), settings)


def save_quantised(settings: Settings, device: torch.device, output: Path) -> int:
    """Write the weights that `torch_denoiser` would hold into the folder `output`, and return their bytes."""
    scheme = format_for(settings)
    assert scheme is not None
    reader = open_dit(settings)
    require(not reader.stored, f"{reader.files.folder} is quantised already. Set model.weights to unquantised weights.")
    sources = [fingerprint([path]) for path in reader.files.paths]
    return write_checkpoint(output, reader, scheme, _packer(reader, scheme, settings, device), settings, sources)
