"""VMAF (Netflix), by the libvmaf in the bundled ffmpeg."""

import contextlib
import csv
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from inference.errors import InputError
from inference.evaluation.meter import Meter, measure
from inference.media import ffmpeg

SMALLEST_SIDE = 32  # libvmaf's four wavelet scales read outside a smaller frame
# One pipe carries both clips, each frame above its reference. VMAF reads luma only.
_GRAPH = (
    "scale=out_color_matrix=bt709:out_range=tv:flags=accurate_rnd+full_chroma_int,format=yuv444p,split[a][b];"
    "[a]crop=iw:ih/2:0:0[own];[b]crop=iw:ih/2:0:ih/2[reference];"
    "[own][reference]libvmaf=log_fmt=csv:log_path=vmaf.csv"
)


def vmaf(frames: Iterable[np.ndarray], reference: Iterable[np.ndarray]) -> float:
    """Return the mean over frames of the model vmaf_v0.6.1, from 0 to 100, at the clips' own size.

    Clips are uint8 [frames, H, W, 3], or iterables of such frames. A still clip scores about 97.4 against itself.
    """
    return measure(VmafMeter(), frames, reference)


class VmafMeter(Meter):
    """Feeds the frames to an ffmpeg that starts with the first, and reads its log at the end."""

    def __init__(self) -> None:
        super().__init__()
        self._scratch = tempfile.TemporaryDirectory()
        self._folder = Path(self._scratch.name)
        self._process: subprocess.Popen[bytes] | None = None

    def _start(self, height: int, width: int) -> subprocess.Popen[bytes]:
        if min(height, width) < SMALLEST_SIDE:
            raise InputError(f"Frames of {width}x{height} are too small. VMAF needs {SMALLEST_SIDE} pixels a side.")
        source = ["-f", "rawvideo", "-pix_fmt", "rgb24", "-video_size", f"{width}x{2 * height}", "-i", "-"]
        command = ffmpeg.command([*source, "-filter_complex", _GRAPH, "-f", "null", "-"])
        with (self._folder / "errors").open("wb") as log:
            return subprocess.Popen(
                command, stdin=subprocess.PIPE, stderr=log, cwd=self._folder, start_new_session=True
            )

    def add(self, frame: np.ndarray, reference: np.ndarray) -> None:
        if self._process is None:
            self._process = self._start(*frame.shape[:2])
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # ffmpeg has stopped, and `finish` says why
            self._process.stdin.write(np.concatenate([frame, reference]).tobytes())

    def _wait(self) -> int:
        """End ffmpeg's input, and return its exit status."""
        if self._process is None:
            return 0
        self._process.communicate()
        return self._process.returncode

    def finish(self) -> list[float]:
        if status := self._wait():
            reason = ffmpeg.reason((self._folder / "errors").read_bytes(), status)
            raise InputError(f"VMAF needs an ffmpeg built with libvmaf (ffmpeg: {reason})")
        with (self._folder / "vmaf.csv").open() as log:
            return [float(row["vmaf"]) for row in csv.DictReader(log)]

    def close(self) -> None:
        self._wait()
        self._scratch.cleanup()
