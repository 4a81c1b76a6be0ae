"""Writing video so that a stop at any moment loses neither finished chunks nor an earlier file.

An encoder that stays open holds frames back, and the mp4 muxer holds a fragment until the next one starts.
So each write is encoded to its end by an ffmpeg of its own and appended to the partial file as mp4 fragments.
When `write` returns, its frames are playable whatever is killed next.
"""

import itertools
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Self

import numpy as np

from inference.errors import InputError
from inference.media import ffmpeg

_COLOUR = (
    "scale=out_color_matrix=bt709:out_range=tv:flags=bicubic+accurate_rnd+full_chroma_int,format=yuv420p,"
    "setparams=colorspace=bt709:color_primaries=bt709:color_trc=bt709:range=tv"
)
_H264 = ("-vf", _COLOUR, "-c:v", "libx264", "-crf", "14", "-preset", "fast")
_MP4 = ("-movflags", "+faststart", "-f", "mp4")
_GIF = ("-vf", "split[a][b];[a]palettegen=reserve_transparent=0[p];[b][p]paletteuse", "-f", "gif")


def check_writable(path: Path) -> None:
    """Refuse a path that `VideoWriter` cannot write. Creates nothing."""
    _check_target(Path(path), (".mp4",))


class VideoWriter:
    """Streams chunks into `partial_path`, and puts the whole video at `path` on a clean exit.

    After an exception the partial file stays, with every frame that was written. With no frames written,
    no file is made. There is a key frame at each write, and every `chunk_frames` within one.
    """

    def __init__(self, path: Path, fps: int, chunk_frames: int) -> None:
        self.path = Path(path)
        check_writable(self.path)
        self.fps = fps
        self.chunk_frames = chunk_frames
        self.partial_path = _free_partial_path(self.path)
        self.frames_written = 0
        self._frame_shape: tuple[int, ...] = ()
        self._fragments = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is not None or not self.frames_written:
            return
        # Copying the fragments into an indexed mp4 gives players its length, and lets them seek.
        with _replacing(self.path, self._failure()) as scratch:
            source = ["-i", ffmpeg.file_url(self.partial_path)]
            ffmpeg.run([*source, "-c", "copy", *_MP4, ffmpeg.file_url(scratch)], self._failure())
        self.partial_path.unlink()

    def write(self, frames: np.ndarray) -> None:
        """Append uint8 [n, H, W, 3]. The first write sets the size."""
        if len(frames) == 0:
            return
        _check_frames(frames, even=True)
        if self.frames_written and frames.shape[1:] != self._frame_shape:
            raise InputError(f"Frames of shape {frames.shape[1:]} follow frames of {self._frame_shape}. Keep one size.")
        encoded = self._encode(frames)
        try:
            if self.frames_written:
                self._append(_without_header(encoded))
            else:
                self._start(encoded)
        except OSError as error:
            raise InputError(f"{self._failure()} ({error.strerror})") from None
        self._frame_shape = frames.shape[1:]
        self._fragments += -(-len(frames) // self.chunk_frames)
        self.frames_written += len(frames)

    def _encode(self, frames: np.ndarray) -> bytes:
        """A fragmented mp4 whose times and fragment numbers carry on from the frames already written."""
        # `stitchable` makes the codec's header the same for every chunk; without B-frames, none needs an
        # edit list.
        codec = f"stitchable=1:bframes=0:scenecut=0:keyint={self.chunk_frames}"
        return ffmpeg.run(
            [
                *_raw_input(frames, self.fps),
                *_H264,
                *("-x264-params", codec, "-output_ts_offset", f"{self.frames_written / self.fps:.6f}"),
                *("-movflags", "+empty_moov+frag_keyframe+frag_discont+default_base_moof+skip_trailer"),
                *("-avoid_negative_ts", "disabled", "-fragment_index", str(self._fragments + 1)),
                *("-f", "mp4", "-"),
            ],
            self._failure(),
            frames.tobytes(),
        )

    def _start(self, data: bytes) -> None:
        self.partial_path = _free_partial_path(self.path)  # another run may have taken the name meanwhile
        self.partial_path.touch(exist_ok=False)
        try:
            self._append(data)
        except BaseException:
            self.partial_path.unlink()
            raise

    def _append(self, data: bytes) -> None:
        """Add all of `data` or none of it, so that the file never ends inside a fragment."""
        size = self.partial_path.stat().st_size
        try:
            with self.partial_path.open("ab") as file:
                file.write(data)
        except BaseException:
            os.truncate(self.partial_path, size)
            raise

    def _failure(self) -> str:
        kept = f". The first {self.frames_written} frames are in '{self.partial_path}'"
        return _cannot_write(self.path) + (kept if self.frames_written else "")


def write_video(path: str | os.PathLike, frames: np.ndarray, fps: int) -> None:
    """Write uint8 [n, H, W, 3] as an mp4 or a GIF, by the suffix. A failure leaves `path` as it was."""
    path = Path(path)
    _check_target(path, (".mp4", ".gif"))
    is_gif = path.suffix.lower() == ".gif"
    _check_frames(frames, even=not is_gif)
    output = _GIF if is_gif else (*_H264, *_MP4)
    with _replacing(path, _cannot_write(path)) as scratch:
        arguments = [*_raw_input(frames, fps), *output, ffmpeg.file_url(scratch)]
        ffmpeg.run(arguments, _cannot_write(path), frames.tobytes())


def encode_mp4(frames: np.ndarray, fps: int) -> bytes:
    """The bytes of the mp4 that `write_video` writes, to embed in a notebook or a page."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "video.mp4")
        write_video(path, frames, fps)
        return path.read_bytes()


def _check_target(path: Path, suffixes: Sequence[str]) -> None:
    if os.path.isdir(path):
        raise InputError(f"Output '{path}' is a folder. Name a file, such as '{path / 'out.mp4'}'.")
    if path.suffix.lower() not in suffixes:
        raise InputError(f"Output '{path}' must end in {' or '.join(suffixes)}.")
    if not os.path.isdir(path.parent):
        raise InputError(f"Output folder '{path.parent}' does not exist. Create it, or choose another.")
    if os.path.exists(path) and not os.access(path, os.W_OK):
        raise InputError(f"Output '{path}' is read-only. Choose another name.")
    try:
        with tempfile.TemporaryDirectory(prefix=".magiflow-", dir=path.parent) as folder:
            Path(folder, _free_partial_path(path).name).touch()  # the longest name that will be needed
    except OSError as error:
        raise InputError(f"Cannot write '{path}': {error.strerror}. Choose another path.") from None


def _check_frames(frames: np.ndarray, even: bool) -> None:
    if frames.dtype != np.uint8 or frames.ndim != 4 or frames.shape[3] != 3 or frames.size == 0:
        raise InputError(f"The frames are {frames.dtype} {frames.shape}. Give uint8 [n, height, width, 3].")
    height, width = frames.shape[1:3]
    if even and (height % 2 or width % 2):
        raise InputError(f"An mp4 needs even sides, but the frames are {width}x{height}. Crop them by one.")


def _cannot_write(path: Path) -> str:
    return f"Could not write '{path}'. Check that the disk has space"


def _raw_input(frames: np.ndarray, fps: int) -> list[str]:
    if fps <= 0:
        raise InputError(f"fps={fps} must be positive.")
    size = f"{frames.shape[2]}x{frames.shape[1]}"
    return ["-f", "rawvideo", "-pix_fmt", "rgb24", "-video_size", size, "-framerate", str(fps), "-i", "-"]


def _free_partial_path(path: Path) -> Path:
    """The first of out.partial.mp4, out.partial-2.mp4, ... that does not exist."""
    labels = itertools.chain(["partial"], (f"partial-{number}" for number in itertools.count(2)))
    names = (path.with_name(f"{path.stem}.{label}{path.suffix}") for label in labels)
    return next(name for name in names if not os.path.lexists(name))


def _without_header(mp4: bytes) -> bytes:
    """From the first fragment on. An mp4 is a row of boxes, each led by its size and its type."""
    offset = 0
    while mp4[offset + 4 : offset + 8] in (b"ftyp", b"moov"):
        offset += int.from_bytes(mp4[offset : offset + 4], "big")
    return mp4[offset:]


@contextmanager
def _replacing(path: Path, failure: str) -> Iterator[Path]:
    """A scratch path on the same disk, which is renamed onto `path` if the block succeeds."""
    try:
        with tempfile.TemporaryDirectory(prefix=".magiflow-", dir=path.parent) as folder:
            scratch = Path(folder, path.name)
            yield scratch
            scratch.replace(path)
    except OSError as error:
        raise InputError(f"{failure} ({error.strerror})") from None
