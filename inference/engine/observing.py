"""Measure what each large linear is fed, by running small clips through the unquantised model a layer at a time."""

import hashlib
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from inference.checkpoint.cache import cached
from inference.checkpoint.reader import DitReader
from inference.config.compose import instantiate
from inference.core.dit import LayeredDiT
from inference.core.family import Inputs, Noise
from inference.core.layout import Layout
from inference.core.script import Script
from inference.core.settings import Settings
from inference.engine.sampler import Sampler
from inference.errors import require
from inference.job import Job, on_device
from inference.kv.compressor import Native
from inference.quant.options import CALIBRATION_CHUNKS, calibration_prompts, calibration_settings
from inference.quant.scheme import InputStatistics
from inference.reuse.policy import NoReuse

Statistics = dict[str, InputStatistics]
"""The statistics of each large linear's input, keyed by the module's name in the DiT."""

CACHE_FOLDER = "calibration-v1"
FIRST_SEED = 1 << 40
"""Calibration's seeds start far from those that people use, so that no result is measured on its own noise."""
MOMENT_BLOCK = 256
RESIDENT_BYTES = 1 << 25
"""A checkpoint no larger than this is simply loaded whole."""


class Observer:
    """A forward pre-hook that keeps running totals, so its memory does not grow with the prompts."""

    def __init__(self, channels: int, device: torch.device) -> None:
        size = max(size for size in range(1, MOMENT_BLOCK + 1) if channels % size == 0)
        self.peak = torch.zeros(channels, device=device)
        self.products = torch.zeros(channels // size, size, size, device=device)
        self.tokens = 0

    def __call__(self, module: nn.Module, arguments: tuple[Tensor]) -> None:
        rows = arguments[0].flatten(0, -2).float()
        self.peak = torch.maximum(self.peak, rows.abs().amax(0))
        blocks = rows.unflatten(1, (len(self.products), -1)).transpose(0, 1)
        self.products.baddbmm_(blocks.mT, blocks)
        self.tokens += len(rows)

    def statistics(self) -> InputStatistics:
        return InputStatistics(self.peak.cpu(), self.products.div_(self.tokens).cpu())


def _drop_weights(layer: nn.Module, *_: object) -> None:
    layer.load_state_dict({name: tensor.to("meta") for name, tensor in layer.state_dict().items()}, assign=True)


def streamed_dit(reader: DitReader, device: torch.device) -> LayeredDiT:
    """Return a DiT that reads each layer from the files when its turn comes, and drops it afterwards."""
    dit = reader.empty()
    reader.fill(dit, "outer", device)

    def fetch(index: int, *_: object) -> None:
        reader.fill(dit, f"layers.{index}", device)

    for index, layer in enumerate(dit.layers):
        layer.register_forward_pre_hook(partial(fetch, index))
        layer.register_forward_hook(_drop_weights)
    return dit


def _samplers(dit: LayeredDiT, settings: Settings, prompts: Sequence[Tensor], device: torch.device) -> list[Sampler]:
    job, geometry = on_device(Job(settings, NoReuse(), Native(), CALIBRATION_CHUNKS), device), settings.geometry
    shape = geometry.latent_shape(geometry.chunk_frames)
    return [
        Sampler(job, dit, Inputs(Script.of(rows), Noise(FIRST_SEED + index, shape, device)))
        for index, rows in enumerate(prompts or [dit.null_caption()])
    ]


def observe(
    dit: LayeredDiT, layout: Layout, settings: Settings, prompts: Sequence[Tensor], device: torch.device
) -> Statistics:
    """Measure the linears' inputs over one exact clip for each prompt, or one on the null caption if there is none."""
    observers = {first.module: Observer(first.inputs, device) for first, *_ in layout.fused()}
    for module, observer in observers.items():
        dit.get_submodule(module).register_forward_pre_hook(observer)
    samplers = _samplers(dit, settings, prompts, device)
    steps = sum(sampler.schedule.total_steps for sampler in samplers)
    with tqdm(total=steps, desc="calibrating", unit="step", disable=not settings.progress) as bar:
        while samplers:
            sampler = samplers.pop(0)  # so that a finished clip's K/V are freed
            while not sampler.done:
                sampler.advance()
                bar.update()
    return {module: observer.statistics() for module, observer in observers.items()}


def _measure(reader: DitReader, settings: Settings, prompts: Sequence[str], device: torch.device) -> dict[str, Tensor]:
    """Return the statistics as the cache's file holds them, each tensor under its module's name and its own."""
    rows = instantiate(settings.model.text_encoder).encode(prompts, settings.geometry.text_rows) if prompts else []
    small = sum(file.stat().st_size for file in reader.files.paths) <= RESIDENT_BYTES
    dit = reader.load(device) if small else streamed_dit(reader, device)
    dit.attention = instantiate(settings.attention)
    named: dict[str, Tensor] = {}
    for module, inputs in observe(dit, reader.layout, settings, rows, device).items():
        require(
            inputs.mean_square.isfinite().all(),
            f"The weights in {reader.files.folder} give NaN or infinity before {module}. Download them again.",
        )
        named |= {f"{module}.peak": inputs.peak, f"{module}.moments": inputs.moments}
    return named


def _cache_file(reader: DitReader, settings: Settings, prompts: Sequence[str], device: torch.device) -> Path:
    paths = [*reader.files.paths, *settings.family.config_files()]
    files = [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in paths]
    key = files, asdict(settings.model), settings.height, settings.num_inference_steps, list(prompts), device.type
    name = hashlib.sha256(repr((*key, settings.loras, sorted(reader.files.metadata.items()))).encode()).hexdigest()
    return Path(settings.cache_dir).expanduser() / CACHE_FOLDER / f"{name}.safetensors"


def calibrate(reader: DitReader, settings: Settings, device: torch.device) -> Statistics:
    """Return the statistics of the linears' inputs. They are measured once, and kept in `cache_dir` for all schemes."""
    prompts = [settings.family.clean_prompt(prompt) for prompt in calibration_prompts(settings)]
    settings = calibration_settings(settings)

    file = _cache_file(reader, settings, prompts, device)
    named = cached(file, partial(_measure, reader, settings, prompts, device))
    modules = (first.module for first, *_ in reader.layout.fused())
    return {module: InputStatistics(named[f"{module}.peak"], named[f"{module}.moments"]) for module in modules}
