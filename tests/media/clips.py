"""Clips whose frames carry their own index, so that a test can tell which frames it was given."""

import subprocess
from collections.abc import Iterable
from pathlib import Path

import imageio_ffmpeg
import numpy as np

HEIGHT, WIDTH = 32, 48


def numbered(count: int, start: int = 0) -> np.ndarray:
    """Each frame spells its index in twelve black or white cells, which survive lossy coding."""
    bits = (np.arange(start, start + count)[:, None] >> np.arange(12)) & 1
    cells = (bits * 255).astype(np.uint8).reshape(count, 2, 6, 1)
    return cells.repeat(HEIGHT // 2, axis=1).repeat(WIDTH // 6, axis=2).repeat(3, axis=3)


def numbers(frames: Iterable[np.ndarray]) -> list[int]:
    centres = (frame[HEIGHT // 4 :: HEIGHT // 2, WIDTH // 12 :: WIDTH // 6, 1] for frame in frames)
    return [int((cells.ravel() > 127) @ (1 << np.arange(12))) for cells in centres]


def ffmpeg(*arguments: str | Path, data: bytes = b"") -> subprocess.CompletedProcess[bytes]:
    command = [imageio_ffmpeg.get_ffmpeg_exe(), "-y", *map(str, arguments)]
    return subprocess.run(command, input=data, capture_output=True, check=True)


def save(path: Path, frames: np.ndarray, options: str = "", fps: int | str = 24) -> Path:
    """Encode with ffmpeg directly, apart from the writer under test."""
    source = f"-f rawvideo -pix_fmt rgb24 -s {frames.shape[2]}x{frames.shape[1]} -r {fps} -i -"
    ffmpeg(*source.split(), *options.split(), path, data=frames.tobytes())
    return path
