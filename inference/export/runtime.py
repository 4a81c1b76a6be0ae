"""`denoiser=onnx`: the ordinary sampler's runs, one at a time through an exported graph on ONNX Runtime."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from einops import rearrange
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from inference.attention.backends import Auto
from inference.config.compose import target_of
from inference.core.denoiser import Denoiser
from inference.core.run import Cache, Heads, Run
from inference.core.settings import Settings
from inference.errors import REASON, InputError, refusing, require
from inference.export.folder import GRAPH, TENSORS, check_exportable, check_folder, kv_names, query_name
from inference.kv.cache import KVCache

KV_REMEDY = "Choose another kv=, such as kv=importance, or denoiser=torch."


def _session(graph: Path, providers: Sequence[str]) -> Any:
    import onnxruntime
    from onnxruntime.capi import onnxruntime_pybind11_state as errors

    available = onnxruntime.get_available_providers()
    require(
        isinstance(providers, list) and providers and all(provider in available for provider in providers),
        f"denoiser.providers={providers} must be a list drawn from this ONNX Runtime's: [{','.join(available)}].",
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its threads would otherwise spin on the cores that PyTorch needs between runs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    problem = f"ONNX Runtime cannot load {graph}: {REASON} Export it again."
    with refusing(problem, errors.Fail, errors.InvalidGraph, errors.InvalidProtobuf, errors.RuntimeException):
        return onnxruntime.InferenceSession(graph, options, providers, enable_fallback=False)


def _checked_folder(settings: Settings, path: str | None) -> Path:
    check_exportable(settings)
    for name, chosen in (
        ("compile=true", settings.compile is True),
        ("offload=true", settings.offload is True),
        ("A choice of attention=", target_of(settings.attention) is not Auto),
    ):
        require(not chosen, f"{name} acts on PyTorch's layers, which denoiser=onnx does not run. Leave it out.")
    require(path is not None, "denoiser=onnx needs denoiser.path=FOLDER. Write one with: magiflow export -o FOLDER")
    folder = Path(str(path)).expanduser()
    check_folder(folder, settings)
    return folder


class OnnxDenoiser(Denoiser):
    """The cache stays in PyTorch. A run passes all layers at once, so K/V in flight live for the whole step."""

    attends_through_cache = False

    def __init__(self, settings: Settings, device: torch.device, path: str | None, providers: Sequence[str]) -> None:
        folder = _checked_folder(settings, path)
        self.geometry, self.layers = settings.geometry, range(settings.geometry.layers)
        with refusing(f"{folder / TENSORS} is damaged: {REASON}. Export it again.", SafetensorError):
            tensors = load_file(folder / TENSORS, str(device))
        self._embedding, self._null = tensors["embedding"], tensors["null_caption"]
        self._session = _session(folder / GRAPH, providers)

    def embed(self, latent: Tensor) -> Tensor:
        side = self.geometry.patch_size
        return rearrange(latent, "c f (h p) (w q) -> (f h w) (p q c)", p=side, q=side) @ self._embedding

    def null_caption(self) -> Tensor:
        return self._null

    def _past(self, run: Run, cache: KVCache) -> dict[str, Tensor]:
        nothing = run.latent.new_empty(self.geometry.kv_heads, 0, self.geometry.head_size)
        past = {}
        for layer in self.layers:
            blocks = cache.visible(layer, run.route)
            if run.tokens is not None:
                blocks = [*blocks, cache.store.held[layer][run.route.key]]
            require(all(block.bias is None for block in blocks), f"The ONNX graph takes no bias. {KV_REMEDY}")
            for part, name in enumerate(kv_names("past", layer)):
                past[name] = torch.cat([nothing, *(block[:2][part] for block in blocks)], dim=1)[None]
        return past

    def _run(self, run: Run, cache: KVCache) -> Tensor | None:
        whole = math.prod(run.latent.shape[1:]) // self.geometry.patch_size**2
        tokens = torch.arange(whole) if run.tokens is None else run.tokens.cpu()
        past = self._past(run, cache)
        length, *others = {tensor.shape[2] for tensor in past.values()}
        require(not others, f"The ONNX graph has one mask, so all layers must keep equally many tokens. {KV_REMEDY}")
        mask = torch.ones(length + len(tokens), dtype=torch.int64)
        if run.tokens is not None:  # the past ends with the chunk's old K/V, of which these tokens' are replaced
            mask[length - whole + tokens] = 0
        tensors = {"latent": run.latent, "tokens": tokens, "caption": run.caption.rows, "mask": mask, **past}
        inputs = {name: tensor.numpy(force=True) for name, tensor in tensors.items()}
        inputs |= {"first_frame": np.array(run.positions.first_frame, np.int64), "text_flag": np.array(run.text_flag)}
        times = {"time": run.time, "delta": run.delta}
        inputs |= {name: np.array(time, np.float32) for name, time in times.items() if time is not None}

        names = [name for layer in self.layers for name in (query_name(layer), *kv_names("present", layer))]
        arrays = self._session.run(["velocity", *names], inputs)
        velocity, *present = (torch.from_numpy(array).to(run.latent.device) for array in arrays)
        for layer in self.layers:
            queries, keys, values = (part[0] for part in present[3 * layer : 3 * layer + 3])
            cache.attend(layer, run, Heads(queries, keys, values, hidden=keys.new_empty(0)), None)
        attending_layers = len(self.layers) - (not run.needs_velocity)
        cache.store.tally.attended_pairs += len(tokens) * int(mask.sum()) * attending_layers
        return velocity if run.needs_velocity else None

    def __call__(self, runs: Sequence[Run], cache: Cache) -> list[Tensor | None]:
        if not isinstance(cache, KVCache):
            raise InputError("denoiser=onnx cannot exchange heads inside its graph. Use parallel=none.")
        velocities = [self._run(run, cache) for run in runs]
        for layer in self.layers:
            cache.end_layer(layer)
        return velocities


onnx_denoiser = OnnxDenoiser
"""The `_target_` of `denoiser=onnx`."""
