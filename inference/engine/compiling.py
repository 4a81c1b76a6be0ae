"""`compile=`: whether a stage's per-token arithmetic is fused into kernels, and what happens if that fails."""

import os
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from inference.core.dit import LayeredDiT
from inference.core.fusable import Fusable
from inference.errors import MagiflowWarning
from inference.kernels.products import multiplies_bf16
from inference.planning.fusing import fuses_decoder, fuses_dit
from inference.planning.job import Job

KERNELS_FOLDER = "kernels"
CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"
INDUCTOR_OPTIONS = MappingProxyType({"shape_padding": False})
"""Padding would copy a product's whole input for an odd count of tokens, which cuBLAS does not need."""


def obstacle(device: torch.device, dtype: str) -> str | None:
    """Why nothing can be compiled for this GPU, as far as that is known without trying."""
    if find_spec("triton") is None:
        return "Triton is not installed (on Windows, its package is triton-windows)"
    if dtype == "bfloat16" and not multiplies_bf16(device):
        return f"Triton has no bfloat16 for the {torch.cuda.get_device_properties(device).name}"
    return None


def _say_why(reason: str) -> None:
    message = f"Running without compiled kernels, which is slower: {reason}. compile=false silences this."
    warnings.warn(message, MagiflowWarning, stacklevel=2)


def keep_kernels(cache_dir: str) -> None:
    """PyTorch's own place for them is in the temporary folder. It stays if the user named it, or ours is no use."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    folder = Path(cache_dir).expanduser().absolute() / KERNELS_FOLDER
    if set(str(folder)) & set(" '\""):  # Inductor does not quote it for the C++ compiler
        return
    with suppress(OSError):
        if os.environ.get(CACHE_VARIABLE) in (None, default_cache_dir()):  # importing torch can set the default
            folder.mkdir(parents=True, exist_ok=True)
            if os.access(folder, os.W_OK):
                os.environ[CACHE_VARIABLE] = str(folder)


class Fusion:
    """Runs modules through compiled graphs. Weights are the graphs' inputs, so all modules of a class share them.

    Unless `strict`, the first failure gives one warning, and that call and all later ones run eagerly.
    """

    def __init__(self, strict: bool, backend: Any = "inductor") -> None:
        self.strict, self.backend, self.failed = strict, backend, False
        self._compiled: dict[type, Callable[..., Any]] = {}

    def _graphs(self, kind: type[Fusable]) -> Callable[..., Any]:
        if kind not in self._compiled:
            options: Any = dict(INDUCTOR_OPTIONS) if self.backend == "inductor" else None
            self._compiled[kind] = torch.compile(kind.compute, backend=self.backend, options=options)
        return self._compiled[kind]

    def run(self, module: Fusable, *inputs: Tensor) -> Any:
        if not self.failed:
            try:
                return self._graphs(type(module))(module, *inputs)
            except Exception as error:  # the compilers raise all kinds, and a fault of the module's own recurs below
                if self.strict or isinstance(error, torch.OutOfMemoryError):
                    raise
                self.failed, cause = True, getattr(error, "inner_exception", error)
                first_line = str(cause).strip().partition("\n")[0].rstrip(".")
                _say_why(f"compiling failed with {type(cause).__name__}: {first_line}")
        return module.compute(*inputs)


def fuse(modules: Iterable[Fusable], fusion: Fusion | None) -> None:
    """With None, they run eagerly again."""
    for module in modules:
        module.fusion = fusion


def fuse_dit(dit: LayeredDiT, fusion: Fusion | None) -> None:
    """Attention and the cache stay outside the graphs, and runs go one by one so that no shape depends on them."""
    fuse(dit.fusable(), fusion)
    dit.batch_values = type(dit).batch_values if fusion is None else 0


def compile_for(job: Job, device: torch.device, dit: object, vae: object) -> None:
    """Set the stages up for this job. The choice depends on the job alone, so a call's result never varies."""
    settings = job.settings
    if settings.compile is False or (settings.compile == "auto" and device.type != "cuda"):
        return
    layers, decoder = isinstance(dit, LayeredDiT) and fuses_dit(job), fuses_decoder(job)
    if settings.compile == "auto" and (layers or decoder) and (reason := obstacle(device, settings.model.dtype)):
        _say_why(reason)
        layers = decoder = False
    if layers or decoder:
        keep_kernels(settings.cache_dir)
    fusion = Fusion(strict=settings.compile is True)
    if isinstance(dit, LayeredDiT):
        fuse_dit(dit, fusion if layers else None)
    if job.uses_vae and hasattr(vae, "fusable"):
        fuse(vae.fusable(), fusion if decoder else None)
