"""What a file's picture is, and decoding it to the RGB that a player shows."""

import re
import subprocess
import tempfile
import warnings
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Self

import numpy as np

from inference.errors import InputError, MagiflowWarning
from inference.media import ffmpeg

MAX_PIXELS = 175_000_000  # just under the size at which Pillow itself refuses

_WIDE_GAMUTS = ("bt2020", "smpte431", "smpte432")
_HDR = ("smpte2084", "arib-std-b67")
# 203 nits is HDR's reference white (ITU-R BT.2408). Only the brightest 30% is compressed.
_TONE_MAP = "zscale=t=linear:npl=203,format=gbrapf32le,zscale=p=bt709,tonemap=mobius:param=0.7:desat=0"


def unreadable(path: Path) -> str:
    return f"'{path}' is truncated, damaged or not a video. Give a complete mp4, mov, webm or GIF file"


@dataclass(frozen=True)
class Stream:
    """The moving picture in a file: not its cover art, nor the still that an animated AVIF starts with."""

    path: Path
    index: int
    decoder: tuple[str, ...]
    width: int
    """Upright, as is `height`."""
    height: int
    pixel_aspect: Fraction
    has_alpha: bool
    matrix: str
    primaries: str
    transfer: str

    @classmethod
    def open(cls, path: Path) -> Self:
        """Reads the header and the first frame."""
        source = ["-i", ffmpeg.file_url(path)]
        header = ffmpeg.describe(source)
        pictures = re.findall(
            r"^ +Stream #0:(\d+)\S*: Video: (\w+).*?, (\d+)x(\d+)(?!.*attached pic)(.*)", header, re.M
        )
        if not pictures:
            raise InputError(f"{unreadable(path)} (it holds no picture)")
        index, codec, columns, lines, _ = next((row for row in pictures if " 1 tbn" not in row[-1]), pictures[0])
        if int(columns) * int(lines) > MAX_PIXELS:
            raise InputError(f"Video '{path}' is {columns}x{lines}. Scale it below {MAX_PIXELS:,} pixels.")
        # ffmpeg's own VP8 and VP9 decoders drop the alpha channel.
        libvpx = {"vp8": "libvpx", "vp9": "libvpx-vp9"}.get(codec)
        decoder = ("-c:v", libvpx) if libvpx and re.search(r"(?i)alpha_mode *: 1", header) else ()
        first = ["-map", f"0:{index}", "-frames:v", "1", "-vf", "showinfo", "-f", "null", "-"]
        frame = re.search(
            r"\] n: +0 .* fmt:(\w+) .*sar:(\d+)/(\d+) s:(\d+)x(\d+) (?s:.*?)"
            r"color_space:(\S+) color_primaries:(\S+) color_trc:(\S+)",
            ffmpeg.describe([*decoder, *source, *first]),
        )
        if frame is None:
            raise InputError(f"{unreadable(path)} (it holds no frames)")
        pixels, across, down, width, height, matrix, primaries, transfer = frame.groups()
        is_untagged_hd = matrix == "unknown" and (int(lines) >= 720 or int(columns) >= 1280)
        return cls(
            path,
            int(index),
            decoder,
            int(width),
            int(height),
            Fraction(int(across), int(down)) or Fraction(1),
            has_alpha=bool(re.match(r"yuva|gbrap|ya\d|pal8|rgba|bgra|argb|abgr", pixels)),
            matrix="bt709" if is_untagged_hd else "auto",
            primaries=primaries,
            transfer=transfer,
        )

    @property
    def shown_size(self) -> tuple[int, int]:
        """Width and height, in square pixels."""
        return max(round(self.width * self.pixel_aspect), 1), self.height

    @property
    def is_srgb(self) -> bool:
        return self.primaries not in _WIDE_GAMUTS and self.transfer not in _HDR

    def arguments(self, seek: Sequence[str]) -> list[str]:
        """Open the stream, on the file's own clock."""
        source = [*self.decoder, "-i", ffmpeg.file_url(self.path), "-map", f"0:{self.index}"]
        return ["-xerror", "-copyts", "-fflags", "+genpts", *seek, *source]

    def warn_of_colours(self) -> None:
        message = (
            f"'{self.path}' has {self.primaries} colours ({self.transfer}) that cannot be converted here, "
            "so they will look flat. Export it as sRGB first."
        )
        warnings.warn(message, MagiflowWarning, stacklevel=2)

    def _to_srgb(self) -> list[str]:
        if self.is_srgb:
            return []
        if " zscale " not in ffmpeg.run(["-filters"], "Cannot run ffmpeg").decode():
            self.warn_of_colours()
            return []
        primaries = "bt2020" if self.primaries == "unknown" else self.primaries
        transfer = self.transfer if self.transfer in _HDR else "iec61966-2-1"
        tagged = ["format=gbrap16le", f"setparams=color_primaries={primaries}:color_trc={transfer}"]
        return [*tagged, *([_TONE_MAP] if transfer in _HDR else []), "zscale=p=bt709:t=iec61966-2-1,format=gbrap"]

    def decode(
        self, size: tuple[int, int], seek: Sequence[str] = (), timing: Sequence[str] = (), count: int | None = None
    ) -> Generator[np.ndarray, None, None]:
        """sRGB frames of `size`, as uint8 [H, W, 3], or [H, W, 4] with alpha. `timing` are filters that pick frames."""
        width, height = size
        channels, pixels = (4, "rgba") if self.has_alpha else (3, "rgb24")
        scale = f"scale={width}:{height}:in_color_matrix={self.matrix}:flags=bicubic+accurate_rnd+full_chroma_int"
        filters = ",".join([*timing, scale, *self._to_srgb(), f"format={pixels}"])
        arguments = [*self.arguments(seek), "-vf", filters, *(["-frames:v", str(count)] if count else [])]
        command = ffmpeg.command([*arguments, "-fps_mode", "passthrough", "-f", "rawvideo", "-"])
        decoded, length = 0, height * width * channels
        with (
            tempfile.TemporaryFile() as log,
            subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, start_new_session=True) as process,
        ):
            assert process.stdout is not None
            try:
                while len(frame := bytearray(process.stdout.read(length))) == length:
                    decoded += 1
                    yield np.frombuffer(frame, np.uint8).reshape(height, width, channels)
                status = process.wait()
            finally:
                process.kill()
            if status or not decoded:
                log.seek(0)
                raise InputError(f"{unreadable(self.path)} (ffmpeg: {ffmpeg.reason(log.read(), status)})")
