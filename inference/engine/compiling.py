"""`compile=`: whether a stage's per-token arithmetic is fused into kernels, and what happens if that fails."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import torch

from inference.attention.backends import Auto, Sdpa
from inference.core.dit import Fusable
from inference.errors import warn
from inference.job import Job
from inference.kernels.products import multiplies_bf16
from inference.planning.fusing import fuses_decoder, fuses_dit

KERNELS_FOLDER = "kernels"
CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"
INDUCTOR_OPTIONS = MappingProxyType({"shape_padding": False, "size_asserts": False})
"""Padding would copy a product's whole input for an odd count of tokens, which cuBLAS does not need.

The asserts would cost the host a check of every weight at every call, after the graph's guards have made the same.
"""
WHOLE_PASSES_FROM_CHUNKS = 32
"""The graph of a whole pass takes far longer to build than a layer's, so it is only for videos of this length."""
_COMPILER_LOCK = threading.RLock()
"""PyTorch's compiler has one state for the whole process: no thread may call a graph while another traces one."""


def _obstacle(device: torch.device, dtype: str) -> str | None:
    """Return why nothing can be compiled for this GPU, as far as that is known without trying."""
    if find_spec("triton") is None:
        return "Triton is not installed (on Windows, its package is triton-windows)"
    if dtype == "bfloat16" and not multiplies_bf16(device):
        return f"Triton has no bfloat16 for the {torch.cuda.get_device_properties(device).name}"
    return None


def _warn_of_running_eagerly(reason: str) -> None:
    warn(f"Running without compiled kernels, which is slower: {reason}. compile=false silences this.")


def keep_kernels(cache_dir: str) -> None:
    """Keep compiled kernels under `cache_dir`, unless the user has named a folder for them or ours is of no use."""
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

    def run(self, module: Fusable, *inputs: Any) -> Any:
        if not self.failed:
            try:
                with _COMPILER_LOCK:
                    return self._graphs(type(module))(module, *inputs)
            except Exception as error:  # the compilers raise all kinds, and a fault of the module's own recurs below
                if self.strict or isinstance(error, torch.OutOfMemoryError):
                    raise
                self.failed = True
                cause = getattr(error, "inner_exception", error)
                first_line = str(cause).strip().partition("\n")[0].rstrip(".")
                _warn_of_running_eagerly(f"compiling failed with {type(cause).__name__}: {first_line}")
        return module.compute(*inputs)


class Runners(NamedTuple):
    """The runners that compile one video's DiT and its decoder. A stage that has None runs eagerly."""

    dit: Fusion | None = None
    decoder: Fusion | None = None


def compiles_whole_passes(job: Job) -> bool:
    """Return whether the job's steady passes are each one graph. That attends with SDPA, as a CPU does only in fp32."""
    settings = job.placed
    if settings.compile is not True or job.chunks < WHOLE_PASSES_FROM_CHUNKS:
        return False
    runs_everything = job.timeline.clean_runs and not job.reuse.skippable_layers(settings.geometry.layers)
    is_plain = job.ranks == 1 and not settings.offload and type(job.attention) in (Auto, Sdpa)
    suits_device = not job.shares_memory and (job.on_gpu or settings.model.dtype == "float32")
    is_steady = settings.family.has_steady_passes and job.storage.allows_steady_passes
    return runs_everything and is_plain and suits_device and is_steady


def choose_runners(job: Job, device: torch.device, tell: Callable[[str], None] = _warn_of_running_eagerly) -> Runners:
    """Decide what to compile. The choice depends on the job alone, so a call's result never varies.

    If `compile=auto` would compile and cannot, `tell` is given the reason.
    """
    settings, is_auto = job.settings, job.settings.compile == "auto"
    if settings.compile is False or (is_auto and device.type != "cuda"):
        return Runners()
    dit, decoder = fuses_dit(job), fuses_decoder(job)
    if not (dit or decoder):
        return Runners()
    if is_auto and (reason := _obstacle(device, settings.model.dtype)):
        tell(reason)
        return Runners()
    keep_kernels(settings.cache_dir)
    fusion = Fusion(strict=not is_auto)
    return Runners(fusion if dit else None, fusion if decoder else None)
