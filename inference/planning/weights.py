"""Works out the bytes of each stage's weights from their dimensions alone."""

from typing import NamedTuple

import torch

from inference.config.compose import target_of
from inference.config.placement import placed
from inference.core.components import CodecFootprint, EncodingFootprint, TextEncoder, TextFootprint, VideoCodec, adapt
from inference.core.settings import Settings
from inference.job import Job
from inference.quant.formats import format_for


class DitBytes(NamedTuple):
    outer: int
    layers: list[int]

    @property
    def total(self) -> int:
        return self.outer + sum(self.layers)


def scheme_name(settings: Settings) -> str:
    """Return how the DiT's large linears are quantised: "fp8", "int8", "int4" or "none"."""
    return settings.model.stored_scheme or settings.quant["scheme"]


def dit_bytes(settings: Settings) -> DitBytes:
    """Return the bytes of the DiT's weights. They count as 0 if its family gives no layout."""
    layout, dtype, scheme = settings.family.layout, getattr(torch, settings.model.dtype), format_for(settings)
    if layout is None:
        return DitBytes(0, [0])
    last = layout.layers - 1
    alike = [layer if layer in (0, last) else 1 for layer in range(layout.layers)]
    sizes = {layer: sum(spec.nbytes for spec in layout.layer_tensors(layer, dtype, scheme)) for layer in set(alike)}
    return DitBytes(sum(spec.nbytes for spec in layout.outer_tensors(dtype)), [sizes[layer] for layer in alike])


def text_footprint(settings: Settings) -> TextFootprint:
    return adapt(target_of(settings.model.text_encoder), TextEncoder).footprint(settings)


def used_text_encoder(job: Job) -> TextFootprint:
    """Return the footprint of the job's text encoder, which is empty if the job does not run it."""
    return text_footprint(job.placed) if job.encodes_text else TextFootprint()


def mapped_dit_bytes(settings: Settings) -> int:
    """Return the bytes that stay views of the released files in host memory: tensors not joined or converted."""
    family, model, scheme = settings.family, settings.model, format_for(settings)
    if family.layout is None or family.released_dtype != model.dtype:
        return 0
    copied = tuple(
        f"{linear.name}."
        for fused in family.layout.fused()
        for linear in fused
        if len(fused) > 1 or (scheme and scheme.covers(linear) and not model.stored_scheme)
    )
    specs = family.layout.tensors(getattr(torch, model.dtype), scheme)
    return sum(spec.nbytes for spec in specs if spec.dtype != torch.float32 and not spec.name.startswith(copied))


def vae_footprint(settings: Settings) -> CodecFootprint:
    return adapt(target_of(settings.coder("vae")), VideoCodec).footprint(placed(settings))


def used_vae(job: Job) -> CodecFootprint:
    """Return the footprint of the job's VAE, with no part that the job does not run."""
    footprint = vae_footprint(job.placed) if job.uses_vae else CodecFootprint()
    return footprint if job.restyles else footprint._replace(restyling=EncodingFootprint())
