"""VMAF (Netflix), by the libvmaf in the bundled ffmpeg."""

import contextlib
import itertools
import json
import statistics
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from inference.errors import InputError
from inference.evaluation.metrics import frame_pairs
from inference.media import ffmpeg

SMALLEST_SIDE = 32  # libvmaf's four wavelet scales read outside a smaller frame
# One pipe carries both clips, each frame above its reference. VMAF reads luma only.
_GRAPH = (
    "scale=out_color_matrix=bt709:out_range=tv:flags=accurate_rnd+full_chroma_int,format=yuv444p,split[a][b];"
    "[a]crop=iw:ih/2:0:0[own];[b]crop=iw:ih/2:0:ih/2[reference];"
    "[own][reference]libvmaf=log_fmt=json:log_path=vmaf.json"
)


def vmaf(frames: Iterable[np.ndarray], reference: Iterable[np.ndarray]) -> float:
    """The mean over frames of the model vmaf_v0.6.1, from 0 to 100, at the clips' own size.

    Clips are uint8 [frames, H, W, 3], or iterables of such frames. A still clip scores about 97.4 against itself.
    """
    pairs = frame_pairs(frames, reference)
    first = next(pairs)
    height, width = first[0].shape[:2]
    if min(height, width) < SMALLEST_SIDE:
        raise InputError(f"Frames of {width}x{height} are too small. VMAF needs {SMALLEST_SIDE} pixels a side.")
    source = ["-f", "rawvideo", "-pix_fmt", "rgb24", "-video_size", f"{width}x{2 * height}", "-i", "-"]
    command = ffmpeg.command([*source, "-filter_complex", _GRAPH, "-f", "null", "-"])
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as log:
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stderr=log, cwd=folder, start_new_session=True)
        with contextlib.suppress(BrokenPipeError), process:  # ffmpeg has stopped, and its log says why
            assert process.stdin is not None
            for pair in itertools.chain([first], pairs):
                process.stdin.write(np.concatenate(pair).tobytes())
        if status := process.wait():
            log.seek(0)
            raise InputError(f"VMAF needs an ffmpeg built with libvmaf (ffmpeg: {ffmpeg.reason(log.read(), status)})")
        scores = json.loads(Path(folder, "vmaf.json").read_bytes())["frames"]
    return statistics.fmean(frame["metrics"]["vmaf"] for frame in scores)
