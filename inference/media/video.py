"""Reading video: every frame of a clip, or only its end at another size and rate."""

import math
import os
import re
import subprocess
import tempfile
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import numpy as np

from inference.errors import InputError
from inference.media import ffmpeg
from inference.media.image import MAX_PIXELS, check_fit, read_image

_KEY, _DISCARD = 0x1, 0x4  # ffmpeg's packet flags


@dataclass(frozen=True)
class _Packet:
    """One coded frame. Times are in seconds, on the file's own clock."""

    decoded_at: float
    start: float
    end: float
    flags: int


def read_video_end(
    source: str | os.PathLike | np.ndarray, frames: int, height: int, width: int, fps: int, fit: str = "crop"
) -> np.ndarray:
    """The last `frames` frames of a clip at `fps`, as uint8 [n, height, width, 3]; fewer if it is shorter.

    The last frame returned is the clip's last, and each earlier one is what a player shows 1/fps before
    the next. An array [frames, H, W, 3] is taken as already at `fps`.
    """
    check_fit(fit)
    if frames < 1 or fps < 1:
        raise InputError(f"Cannot read {frames} frames at {fps} fps. Both must be at least 1.")
    if isinstance(source, np.ndarray):
        if source.ndim != 4 or source.shape[3] != 3 or source.size == 0:
            raise InputError(f"The video array has shape {source.shape}. Give [frames, height, width, 3].")
        return np.stack([read_image(frame, height, width, fit) for frame in source[-frames:]])
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"The video is a {type(source).__name__}. Give a path or an array of frames.")

    path = _existing(source)
    packets = _packets_at_end(path, frames / fps)
    count, origin = _sample_times(packets, frames, fps)
    filters = [
        "settb=AVTB",
        f"setpts=PTS-({origin:.6f})/TB",
        f"fps={fps}:start_time=0:round=up",  # frame k is the one on show at origin + k / fps
        _to_rgb("w=round(iw*sar):h=ih"),  # square pixels
    ]
    decoded = _decode(path, _seek_before(packets, origin), ["-vf", ",".join(filters), "-frames:v", str(count)])
    return np.stack([read_image(frame, height, width, fit) for frame in decoded])


def iter_video(path: str | os.PathLike) -> Generator[np.ndarray, None, None]:
    """Every frame once, upright, as uint8 [H, W, 3] at the clip's own size."""
    path = _existing(path)
    _packets_at_end(path, 0)  # refuses a truncated file before the first frame
    return _decode(path, [], ["-vf", _to_rgb("w=iw:h=ih")])


def _existing(source: str | os.PathLike) -> Path:
    path = Path(source)
    if not os.path.isfile(path):
        problem = "is not a file" if os.path.exists(path) else "does not exist"
        raise InputError(f"Video '{os.fspath(source)}' {problem}. Give the path of a local video file.")
    if not os.access(path, os.R_OK):
        raise InputError(f"Video '{path}' cannot be read. Check its permissions.")
    return path


def _unreadable(path: Path) -> str:
    return f"'{path}' is truncated, damaged or not a video. Give a complete mp4, mov, webm or GIF file"


def _input(path: Path, seek: Sequence[str]) -> list[str]:
    """Open the first video stream that is not cover art, on the file's own clock."""
    return ["-xerror", "-copyts", "-fflags", "+genpts", *seek, "-i", ffmpeg.file_url(path), "-map", "0:V:0"]


def _to_rgb(size: str) -> str:
    return f"scale={size}:flags=bicubic+accurate_rnd+full_chroma_int,format=rgb24"


def _packets_at_end(path: Path, seconds: float) -> list[_Packet]:
    """The coded frames from a key frame at least `seconds` before the picture ends, or all of them."""
    if _is_cut_gif(path):
        raise InputError(f"{_unreadable(path)} (the GIF's end marker is missing)")
    # A container knows only when its longest stream ends, and sound can outlast the picture.
    for margin in (1, 60):
        packets = _list_packets(path, ["-sseof", str(-(seconds + margin))])
        shown = _shown(packets)
        if shown and shown[-1].end - shown[0].start >= seconds:
            return packets
    packets = _list_packets(path, [])
    if not _shown(packets):
        raise InputError(f"{_unreadable(path)} (it holds no frames)")
    return packets


def _is_cut_gif(path: Path) -> bool:
    """ffmpeg reads a truncated GIF without complaint, as if it ended there."""
    with path.open("rb") as file:
        if file.read(4) != b"GIF8":
            return False
        file.seek(max(path.stat().st_size - 1024, 0))
        return not file.read().rstrip(b"\0\r\n").endswith(b"\0;")


def _list_packets(path: Path, seek: Sequence[str]) -> list[_Packet]:
    """The coded frames from the first key frame at `seek` onwards. Nothing is decoded."""
    arguments = [*_input(path, seek), "-c", "copy"]
    listing = ffmpeg.run([*arguments, "-f", "framecrc", "-"], _unreadable(path)).decode()
    header = dict(re.findall(r"^#(\w+) 0: (\S+)", listing, re.MULTILINE))
    rows = re.findall(r"^0, *(-?\d+), *(-?\d+), *(\d+), *\d+, \w+(?:, F=(\w+))?", listing, re.MULTILINE)
    if not rows:
        return []
    if math.prod(map(int, header["dimensions"].split("x"))) > MAX_PIXELS:
        raise InputError(f"Video '{path}' is {header['dimensions']}. Scale it below {MAX_PIXELS:,} pixels.")
    tick = float(Fraction(header["tb"]))
    packets = []
    for dts, pts, duration, flags in rows:
        start = max(int(pts), int(dts))  # ffmpeg lists a missing display time as -2**63
        end = start + max(int(duration), 1)
        packets.append(_Packet(int(dts) * tick, start * tick, end * tick, int(flags, 16) if flags else _KEY))
    return packets


def _shown(packets: Sequence[_Packet]) -> list[_Packet]:
    """In display order, without the frames that a trimmed clip keeps only to decode others."""
    return sorted((p for p in packets if not p.flags & _DISCARD), key=lambda p: p.start)


def _sample_times(packets: Sequence[_Packet], frames: int, fps: int) -> tuple[int, float]:
    """How many times, 1/fps apart, to sample the clip, and the first of them."""
    shown = _shown(packets)
    # Sampling in the middle of a frame keeps rounded timestamps from dropping or doubling any.
    last = shown[-1].end - min(shown[-1].end - shown[-1].start, 1 / fps) / 2
    count = min(frames, math.floor((last - shown[0].start) * fps) + 1)
    return count, last - (count - 1) / fps


def _seek_before(packets: Sequence[_Packet], seconds: float) -> list[str]:
    """Input options that start decoding at the last key frame shown by `seconds`."""
    key = max((p.decoded_at for p in packets if p.flags & _KEY and p.start <= seconds), default=0)
    return ["-noaccurate_seek", "-seek_timestamp", "1", "-ss", f"{key:.6f}"] if key > 0 else []


def _decode(path: Path, seek: Sequence[str], output: Sequence[str]) -> Generator[np.ndarray, None, None]:
    arguments = [*_input(path, seek), *output]
    # PPM states each frame's size, which after rotation is not the size in the file's header.
    arguments += ["-fps_mode", "passthrough", "-c:v", "ppm", "-f", "image2pipe", "-"]
    count = 0
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(
            ffmpeg.command(arguments), stdout=subprocess.PIPE, stderr=log, start_new_session=True
        ) as process,
    ):
        assert process.stdout is not None
        try:
            while process.stdout.readline() == b"P6\n":
                width, height = map(int, process.stdout.readline().split())
                process.stdout.readline()
                pixels = bytearray(process.stdout.read(height * width * 3))
                if len(pixels) < height * width * 3:
                    break
                count += 1
                yield np.frombuffer(pixels, np.uint8).reshape(height, width, 3)
            status = process.wait()
        finally:
            process.kill()
        if status or not count:
            log.seek(0)
            raise InputError(f"{_unreadable(path)} (ffmpeg: {ffmpeg.reason(log.read(), status)})")
