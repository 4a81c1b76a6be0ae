"""How each measured column is named, explained and printed."""

import math
from dataclasses import dataclass, replace

from inference.support.units import engineering
from inference.sweep.metrics import COMPARING, LOWER_IS_BETTER, TOKENS_READ

MISSING = "–"


@dataclass(frozen=True)
class Column:
    name: str
    title: str
    meaning: str
    spec: str = ".4g"
    unit: str = ""
    lower_is_better: bool = False

    @property
    def compares(self) -> bool:
        """Whether it measures nearness to the reference, and so says nothing of the reference itself."""
        return self.name in COMPARING

    @property
    def sign(self) -> int:
        return -1 if self.lower_is_better else 1

    @property
    def is_share(self) -> bool:
        return self.spec.endswith("%")

    @property
    def is_large(self) -> bool:
        """Whether it is given with a prefix such as G."""
        return self.unit in ("B", "FLOPs")

    @property
    def heading(self) -> str:
        return f"{self.title} ({self.unit})" if self.unit and not self.is_large else self.title

    def number(self, value: float, signed: bool = False) -> str:
        if math.isnan(value):
            return MISSING
        if self.is_large:
            return engineering(value, "B" if self.unit == "B" else "").strip()
        value = max(-1.0, min(value, 1.0)) if self.is_share else value  # a t interval knows no bounds
        return format(value, "+" * signed + self.spec).replace("-", "−")

    def change(self, value: float, with_unit: bool = False) -> str:
        """Return a difference, with its sign. That of two shares is in percentage points."""
        unit = "points" if self.is_share else self.unit
        return f"{self.number(value, signed=True).rstrip('%')} {unit * with_unit}".strip()

    def amount(self, value: float) -> str:
        """Return a value with its unit, for use in a sentence."""
        return f"{self.number(value)} {'' if self.is_large else self.unit}".strip()


KNOWN = (
    Column("psnr", "PSNR", "Nearness to the reference, pixel by pixel. 100 dB means identical.", ".1f", "dB"),
    Column("ssim", "SSIM", "Nearness to the reference in local structure, up to 1.", ".4f"),
    Column("vmaf", "VMAF", "Netflix's model of how viewers rate a video against the reference, 0 to 100.", ".1f"),
    Column("lpips", "LPIPS", "Distance from the reference in AlexNet's features. 0 is identical.", ".4f"),
    Column("drift", "Drift", "How far DINOv2's features stray from the first frame's. A frozen video scores 0.", ".3f"),
    Column("motion", "Motion", "Mean optical flow, in pixels a frame. Compare it with the reference's.", ".2f", "px"),
    Column("colour_shift", "Colour shift", "Distance in CIELAB from the colours of the video's start.", ".1f"),
    Column("sharpness_ratio", "Sharpness", "Fine detail over that of the start. Blur is below 1, noise above.", ".2f"),
    Column("following", "Follows prompt", "The share of the caption's claims that a program finds true.", ".0%"),
    Column("recall", "Recall", "How often a hidden object comes back with the right colour and shape.", ".0%"),
    Column("flops", "FLOPs", "The denoiser's arithmetic for one video, as counted while it ran.", unit="FLOPs"),
    Column("seconds", "Latency", "Seconds to denoise and decode one video, after a warm-up.", ".2f", "s"),
    Column("kv_bytes_peak", "KV bytes", "Memory for the attention keys and values of finished chunks.", unit="B"),
    Column(TOKENS_READ, "Tokens read", "The most tokens of the history that one head read in one run.", ",.0f"),
    Column("chunk_runs", "Runs", "A run is one pass of one chunk through the denoiser's layers.", ".1f"),
    Column("first_frame_seconds", "First frame", "Seconds until the first chunk is decoded.", ".2f", "s"),
    Column("kv_bytes_in_flight_peak", "KV in flight", "Keys and values kept for unfinished chunks.", unit="B"),
    Column(
        "peak_memory_bytes",
        "Memory",
        "On a GPU, PyTorch's peak. On a CPU, the whole process, libraries and earlier jobs' leftovers included.",
        unit="B",
    ),
)
SPEED_UP = Column("speed_up", "Speed-up", "The reference's latency over the setting's, timed in turn with it.", ".2f")


def column_named(name: str, lower_is_better: bool = False) -> Column:
    found = next((column for column in KNOWN if column.name == name), Column(name, name, "Your own metric."))
    return replace(found, lower_is_better=lower_is_better or name in LOWER_IS_BETTER)
