"""Copies between the device and host memory, for `kv.offload`."""

import torch
from torch import Tensor


def to_host(tensor: Tensor, device: torch.device) -> Tensor:
    """Pinned if it is to go to a GPU, so that the copy back can overlap with computation."""
    if device.type != "cuda":
        return tensor.cpu()
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor)


class Fetch:
    """Tensors on their way to the device; to a GPU, on a stream of their own."""

    def __init__(self, tensors: list[Tensor], device: torch.device, stream: torch.cuda.Stream | None) -> None:
        self._device, self._arrived = device, None
        if stream is None:
            self._tensors = [tensor.to(device) for tensor in tensors]
            return
        # The host runs ahead of the GPU. Waiting keeps it from starting every layer's copy at once.
        stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(stream):
            self._tensors = [tensor.to(device, non_blocking=True) for tensor in tensors]
            self._arrived = stream.record_event()

    def result(self) -> list[Tensor]:
        if self._arrived is not None:
            computing = torch.cuda.current_stream(self._device)
            computing.wait_event(self._arrived)
            for tensor in self._tensors:
                tensor.record_stream(computing)
        return self._tensors
