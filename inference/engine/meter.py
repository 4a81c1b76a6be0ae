"""The time and the memory that one session takes."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch


class Meter:
    """Adds up the time that a session spends working, and notes its peak of memory."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.seconds = 0.0
        self.first_frame_seconds: float | None = None
        self.peak_memory = 0
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)

    @contextmanager
    def measuring(self) -> Iterator[None]:
        """Time some work. The work itself waits for the device, by reading a result at its end."""
        started = time.perf_counter()
        yield
        if self.device.type == "cuda":
            memory = torch.cuda.max_memory_allocated(self.device)
        else:
            memory = psutil.Process().memory_info().rss
        self.peak_memory = max(self.peak_memory, memory)
        self.seconds += time.perf_counter() - started
