"""Measure the PSNR, SSIM and perceptual metrics of two video files."""

import argparse
import itertools
import json
import math
import statistics
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

import numpy as np

from inference.cli.options import add_number, add_repeatable
from inference.errors import require
from inference.evaluation import metrics
from inference.evaluation.meter import Meter, measure
from inference.evaluation.named import NAMES, WITHOUT_REFERENCE, load_named
from inference.media.video import iter_video


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("video", type=Path, metavar="A", help="a video file")
    parser.add_argument("reference", type=Path, metavar="B", help="the reference, of the same size and length")
    add_number(parser, "--chunk-frames", 24, "frames a chunk")
    add_repeatable(parser, "--metric", "a further metric", choices=NAMES)
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    # Two passes: the quick one finds a difference in length before the slow SSIM starts.
    errors = [metrics.frame_error(a, b) for a, b in _frame_pairs(args.video, args.reference)]
    psnr = metrics.psnr_from_errors(errors)
    by_chunk = metrics.chunk_psnr_from_errors(errors, args.chunk_frames)
    further = {name: load_named(name) for name in args.metric}
    ssim = statistics.fmean(metrics.frame_ssim(a, b) for a, b in _frame_pairs(args.video, args.reference))
    scores = {name: _scores(name, metric, args.video, args.reference) for name, metric in further.items()}

    if args.json:
        named = {name: own for name, (own, *_) in scores.items()}
        named |= {f"reference_{name}": other[0] for name, (_, *other) in scores.items() if other}
        known = {name: value if math.isfinite(value) else None for name, value in named.items()}  # JSON has no NaN
        print(json.dumps({"frames": len(errors), "psnr": psnr, "ssim": ssim, "psnr_by_chunk": by_chunk} | known))
        return
    print(f"frames         {len(errors)}")
    print(f"PSNR           {psnr:.2f} dB{'' if any(errors) else ' (identical)'}")
    print(f"SSIM           {ssim:.4f}")
    print(f"PSNR by chunk  {' '.join(f'{value:.2f}' for value in by_chunk)}")
    for name, (own, *other) in scores.items():
        print(f"{name:<14} {own:.4g}" + "".join(f" (the reference: {value:.4g})" for value in other))


def _scores(name: str, new_meter: Callable[[], Meter], video: Path, reference: Path) -> list[float]:
    """Return one score of the pair, or one of each video if the metric needs no reference."""
    with closing(iter_video(video)) as own, closing(iter_video(reference)) as other:
        if name in WITHOUT_REFERENCE:
            return [measure(new_meter(), own), measure(new_meter(), other)]
        return [measure(new_meter(), own, other)]


def _frame_pairs(first: Path, second: Path) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    first_length = second_length = 0
    with closing(iter_video(first)) as first_frames, closing(iter_video(second)) as second_frames:
        for a, b in itertools.zip_longest(first_frames, second_frames):
            first_length += a is not None
            second_length += b is not None
            if a is not None and b is not None:
                sizes = f"'{first}' is {a.shape[1]}x{a.shape[0]} and '{second}' is {b.shape[1]}x{b.shape[0]}"
                require(a.shape == b.shape, f"{sizes}. Compare videos of the same size.")
                yield a, b
    lengths = f"'{first}' has {first_length} frames and '{second}' has {second_length}"
    require(first_length == second_length, f"{lengths}. Compare videos of the same length.")
