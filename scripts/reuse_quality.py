"""Each reuse policy on nano, beside the exact run and the fewest plain steps that take no fewer runs.

python -m scripts.reuse_quality [--pairs 36] [--plot FILE.png] [--method "OVERRIDE ..."] [OVERRIDE ...]
"""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import fmean

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, ScalarFormatter

import inference
from inference.engine.pipeline import Pipeline
from inference.evaluation.metrics import psnr
from inference.nano.checker import following
from inference.nano.scenes import moving_captions
from inference.planning.work import fewest_steps
from scripts.timing import arguments, interval, print_table

SETTINGS = ("num_frames=64", "num_inference_steps=64", "alone_run=false", "progress=false")
FLOWCACHE = "reuse=flowcache"
METHODS = (
    "preset=balanced",
    "preset=fast",
    "reuse=forecast reuse.plan=[1,1,2,2]",
    "reuse=forecast reuse.plan=[1,1,1,2]",
    FLOWCACHE,
    "reuse=flowcache reuse.threshold=0.01",
    "reuse=teacache",
    "reuse=motioncache",
)
TUNING_CAPTIONS = frozenset((7 * index + 3) % 72 for index in range(20))
"""The presets were chosen on these, with seeds from 2000."""


@dataclass
class Result:
    runs: float
    psnrs: list[float]
    following: float


class Trial:
    """Each pair has its own caption and its own seed."""

    def __init__(self, pipe: Pipeline, pairs: int) -> None:
        unseen = [caption for index, caption in enumerate(moving_captions()) if index not in TUNING_CAPTIONS]
        self.pipe, self.captions = pipe, np.resize(np.random.default_rng(0).permutation(unseen), pairs).tolist()
        self.references: list[np.ndarray] = []
        self.measure = cache(self._measure)
        self.exact = self.measure("")

    def _measure(self, method: str) -> Result:
        variant = self.pipe.variant(*method.split())
        outputs = [variant(caption, seed=seed) for seed, caption in enumerate(self.captions)]
        videos = [np.asarray(output.frames) for output in outputs]
        self.references = self.references or videos
        return Result(
            fmean(output.stats["chunk_runs"] for output in outputs),
            list(map(psnr, videos, self.references)),
            fmean(following(video, caption) or 0 for video, caption in zip(videos, self.captions, strict=True)),
        )


def plot(methods: dict[str, Result], plain: dict[int, Result], exact: Result, path: Path) -> None:
    figure = Figure(figsize=(9, 4.2), layout="constrained")
    axes = figure.subplots()
    runs, means = zip(*((result.runs, fmean(result.psnrs)) for _, result in sorted(plain.items())), strict=True)
    axes.plot(runs, means, "x--", color="grey", label="fewer plain steps")
    for index, (method, result) in enumerate(methods.items()):
        marker = "o" if "forecast" in method or "preset" in method else "s"
        axes.plot(result.runs, fmean(result.psnrs), marker, color=f"C{index}", markersize=9, label=method)
    axes.axvline(exact.runs, color="black", linestyle=":", label="the exact run's cost")
    axes.set(xscale="log", xlabel="Chunk runs", ylabel="Mean PSNR against the exact run, dB")
    axes.set_xticks([round(exact.runs / 2**power) for power in range(4)])
    axes.xaxis.set(major_formatter=ScalarFormatter(), minor_formatter=NullFormatter())
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--pairs", type=int, default=36)
    parser.add_argument("--method", action="append", help="overrides for one row, in place of the usual rows")
    parser.add_argument("--plot", type=Path, help="where to draw quality against cost")
    args = parser.parse_intermixed_args()
    trial = Trial(inference.load(*SETTINGS, *args.overrides), args.pairs)
    exact, methods = trial.exact, {method: trial.measure(method) for method in args.method or METHODS}
    job = trial.pipe.stream(trial.captions[0]).job
    plain: dict[int, Result] = {}

    def cells(name: str, result: Result) -> list[str]:
        quality = "" if result is exact else f"{fmean(result.psnrs):.1f} ({min(result.psnrs):.1f})"
        return [name, f"{result.runs:.0f}", f"{exact.runs / result.runs:.2f}", quality, f"{result.following:.1%}"]

    rows = [[*cells("exact", exact), "", ""]]
    for method, result in methods.items():
        steps, gains = fewest_steps(job, min(result.runs, exact.runs)), ["", ""]
        if steps is not None:
            plain[steps] = trial.measure(f"num_inference_steps={steps}")
            gains[0] = f"{interval(result.psnrs, plain[steps].psnrs)} ({steps})"
        if FLOWCACHE in methods and method != FLOWCACHE:
            gains[1] = interval(result.psnrs, methods[FLOWCACHE].psnrs)
        rows.append([*cells(f"`{method}`", result), *gains])
    rows += [[*cells(f"{steps} plain steps", result), "", ""] for steps, result in sorted(plain.items())]
    header = ["Setting", "Runs", "Times fewer", "PSNR (worst), dB", "Following", "Over plain (steps)", "Over FlowCache"]
    print_table(header, rows)
    if args.plot:
        plot(methods, plain, exact, args.plot)


if __name__ == "__main__":
    main()
