"""Load a DiT from the release's layout without holding two copies, and write one back."""

from collections.abc import Mapping
from itertools import groupby

import torch
from torch import Tensor

from inference.checkpoint.check import check_tensors
from inference.checkpoint.files import TensorFiles
from inference.checkpoint.layout import LinearFormat, expected_tensors, linears
from inference.model.dit import MagiDiT
from inference.model.shape import DitShape


def load_dit(
    files: TensorFiles,
    shape: DitShape,
    dtype: torch.dtype,
    device: torch.device,
    quantised: LinearFormat | None = None,
) -> MagiDiT:
    """On a CPU most weights stay views of the mapped files; only the fused ones are copied."""
    expected = expected_tensors(shape, dtype, quantised)
    check_tensors(files, expected, "Choose the model= that matches it, or correct model.weights.")
    with torch.device("meta"):
        dit = MagiDiT(shape, dtype)

    def read(name: str, working: torch.dtype, copied: bool = False) -> Tensor:
        if copied or device.type != "cpu":
            return files.borrow(name).to(device, working)
        return files.read(name, working)

    state = {spec.parameter: read(spec.name, spec.dtype) for spec in expected if spec.parameter}
    for module, group in groupby(linears(shape), lambda linear: linear.module):
        fused = list(group)
        if quantised is not None and quantised.covers(fused[0], shape):
            parts = [
                {
                    part: read(f"{linear.name}.{part}", working)
                    for part, (_, working) in quantised.tensors(linear).items()
                }
                for linear in fused
            ]
            swapped = quantised.build(parts)
            dit.set_submodule(module, swapped)
            state |= swapped.state_dict(prefix=f"{module}.")
        else:
            weights = [read(f"{linear.name}.weight", dtype, copied=len(fused) > 1) for linear in fused]
            state[f"{module}.weight"] = torch.cat(weights) if len(fused) > 1 else weights[0]
    dit.requires_grad_(False).load_state_dict(state, assign=True)
    return dit.eval()


def release_tensors(state: Mapping[str, Tensor], shape: DitShape) -> dict[str, Tensor]:
    """An unquantised `MagiDiT`'s state under the release's names."""
    tensors = {s.name: state[s.parameter] for s in expected_tensors(shape, torch.float32) if s.parameter}
    for module, group in groupby(linears(shape), lambda linear: linear.module):
        fused = list(group)
        weights = state[f"{module}.weight"].split([linear.outputs for linear in fused])
        tensors |= {f"{linear.name}.weight": weight.clone() for linear, weight in zip(fused, weights, strict=True)}
    return tensors
