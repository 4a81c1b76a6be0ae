"""Recall against the history's bytes, for each KV method, on micro's memory test or on nano's.

python -m scripts.recall_curve --plot docs/images/micro_recall.png --picture docs/images/micro_hiding.png
python -m scripts.recall_curve model=nano --budget 10 --budget 20 --budget 40
"""

import argparse
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure
from PIL import Image
from scipy.stats import binomtest

import inference
from inference.engine.pipeline import Pipeline
from inference.micro import recall as micro
from inference.nano import recall as nano
from inference.nano.scenes import CHUNK_FRAMES
from scripts.timing import arguments, print_row, print_table

METHODS = ("kv=window", "kv=window kv.sinks=0.25", "kv=importance", "kv=novelty", "kv=novelty kv.bits=4")
BUDGETS_KIB = (160, 320, 640, 1280)
"""A chunk of micro's takes 320."""

Clip = micro.RecallClip | nano.RecallClip


class Point(NamedTuple):
    kib: float
    recall: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.recall:.0%} ({100 * self.low:.0f} to {100 * self.high:.0f})"


def point(kib: float, shares: list[float]) -> Point:
    """With Wilson's 95% interval. A clip is one trial however many shapes it has, which errs on the wide side."""
    return Point(kib, fmean(shares), *binomtest(round(sum(shares)), len(shares)).proportion_ci(method="wilson"))


class MemoryTest:
    """Clips whose prefixes are encoded once for all settings."""

    def __init__(self, pipe: Pipeline, clips: list[Clip]) -> None:
        self.pipe, self.clips = pipe, clips
        self.calls: list[dict[str, Any]] = [
            given | {"video": None, "prefix_latents": pipe.vae.encode(torch.tensor(given["video"]))[None]}
            for given in (clip.arguments for clip in clips)
        ]

    def measure(self, *overrides: str) -> Point:
        variant, shares, peak = self.pipe.variant(*overrides), [], 0
        for clip, call in zip(self.clips, self.calls, strict=True):
            out = variant(**call)
            shares.append(float(clip.recalled(np.asarray(out.frames))))
            peak = max(peak, out.stats["kv_bytes_peak"])
        return point(peak / 1024, shares)

    def picture(self, path: Path) -> None:
        """For the first clips, a frame of each chunk of the prefix; then what `kv=full` and `kv=window` draw next."""
        variants, rows = [self.pipe.variant(f"kv={kv}") for kv in ("full", "window")], []
        for clip, call in zip(self.clips[:3], self.calls, strict=False):
            prefix = clip.arguments["video"][1::CHUNK_FRAMES]
            made = [np.asarray(variant(**call).frames)[1] for variant in variants]
            rows.append(np.hstack([*prefix, np.full_like(made[0][:, :16], 255), *made]))
        Image.fromarray(np.vstack([row[:, -min(row.shape[1] for row in rows) :] for row in rows])).save(path)


def plot(curves: dict[str, list[Point]], path: Path) -> None:
    figure = Figure(figsize=(8, 4), layout="constrained")
    axis = figure.subplots()
    for method, points in curves.items():
        kib, recall, low, high = np.transpose(points) * [[1], [100], [100], [100]]
        axis.errorbar(kib, recall, np.abs([recall - low, high - recall]), marker="o", capsize=2, label=method)
    axis.set_xscale("log", base=2)
    axis.xaxis.set_major_formatter("{x:.0f}")
    axis.set(xlabel="history, KiB", ylabel="recall, %", ylim=(0, 102))
    figure.legend(loc="outside right upper")
    figure.savefig(path, dpi=100)


def _arguments() -> argparse.Namespace:
    parser = arguments(__doc__)
    parser.add_argument("--clips", type=int, default=100)
    parser.add_argument("--first-clip", type=int, default=50_000, help="the default is far from any used in tuning")
    parser.add_argument("--method", action="append", help="overrides for one curve, in place of the usual curves")
    parser.add_argument("--budget", action="append", type=int, help="in KiB, in place of the usual budgets")
    parser.add_argument("--plot", type=Path, help="where to draw the curves")
    parser.add_argument("--picture", type=Path, help="where to draw the first clips")
    return parser.parse_intermixed_args()


def main() -> None:
    args = _arguments()
    pipe = inference.load("model=micro", "num_inference_steps=8", "progress=false", *args.overrides)
    world = nano if pipe.settings.model.name.startswith("nano") else micro
    numbers = range(args.first_clip, args.first_clip + args.clips)
    test = MemoryTest(pipe.variant(*world.RECALL_OVERRIDES), [world.RecallClip(number) for number in numbers])
    if args.picture:
        test.picture(args.picture)
    budgets, curves = args.budget or BUDGETS_KIB, {"kv=full": [(full := test.measure("kv=full"))]}
    print(f"`kv=full` holds {full.kib:.0f} KiB and recalls {full}.\n")
    print_table(["Recall (95% interval)", *(f"{budget} KiB" for budget in budgets)], [])
    for method in args.method or METHODS:
        curves[method] = [test.measure(*method.split(), f"kv.budget={budget}KiB") for budget in budgets]
        print_row([f"`{method}`", *curves[method]])
    if args.plot:
        plot(curves, args.plot)


if __name__ == "__main__":
    main()
