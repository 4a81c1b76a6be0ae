"""Find the cheapest forecast plan that holds a PSNR."""

import argparse
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from inference.core.settings import Settings
from inference.errors import require

if TYPE_CHECKING:
    from inference.evaluation.plan_search import Counts, Score, Trial

SMALL_SIDE = 256
MAX_PROMPTS = 100


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", metavar="OVERRIDE", help="such as model=magi_4.5b_distill")
    parser.add_argument("--prompts", type=Path, required=True, help="a file with a few prompts, one a line")
    parser.add_argument("--psnr", type=float, required=True, help="the mean PSNR to hold, in dB")
    parser.add_argument("--worst", action="store_true", help="hold it for the worst prompt, not for the mean")
    parser.add_argument(
        "-o", "--output", type=Path, default=Path("reuse/calibrated.yaml"), help="default: reuse/calibrated.yaml"
    )


def _small_size(settings: Settings) -> list[str]:
    """Overrides for small frames of the same shape, and just enough chunks to fill the window."""
    scale = min(1, SMALL_SIDE / math.sqrt(settings.height * settings.width))
    height, width = (max(32, round(side * scale / 16) * 16) for side in (settings.height, settings.width))
    geometry = settings.geometry
    frames = min(settings.num_frames, (geometry.chunks_in_flight + 1) * geometry.chunk_pixel_frames)
    return [f"height={height}", f"width={width}", f"num_frames={frames}"]


def _check_output(path: Path) -> None:
    require(
        path.suffix == ".yaml" and path.resolve().parent.name == "reuse",
        f"-o {path} must be a .yaml file in a folder named reuse, such as reuse/calibrated.yaml.",
    )
    require(not path.exists(), f"{path} exists. Choose another name with -o, or delete it.")
    nearest = next(folder for folder in path.resolve().parents if folder.exists())
    require(nearest.is_dir() and os.access(nearest, os.W_OK), f"Cannot write {path}. Choose another folder.")


def _forecast(plan: Sequence[int]) -> tuple[str, str]:
    return "reuse=forecast", f"reuse.plan={list(plan)}"


def _row(name: str, score: "Score") -> str:
    return f"{name:<34} {score.chunk_runs:>6g} runs, mean {score.mean_psnr:5.1f} dB, worst {score.worst_psnr:5.1f} dB"


def _on_other_seeds(trial: "Trial", plan: "Counts") -> list[str]:
    """The plan beside the exact run, and beside the fewest plain steps that take no fewer runs a chunk."""
    settings = trial.pipe.settings
    steps = settings.model.accepted_steps(sum(plan))
    return [
        f"{f'exact, {settings.num_inference_steps} steps':<34} {trial.exact_runs:>6g} runs",
        _row(f"forecast {list(plan)}", trial.score(trial.pipe.variant(*_forecast(plan)))),
        _row(f"{steps} plain steps", trial.score(trial.pipe.variant(f"num_inference_steps={steps}"))),
    ]


def run(args: argparse.Namespace) -> None:
    from inference.config.compose import compose, quoted
    from inference.media.prompts import read_prompts

    require(0 < args.psnr < 100, f"--psnr {args.psnr:g} must be between 0 and 100. 35 is hard to tell from exact.")
    prompts = read_prompts(args.prompts)
    require(len(prompts) <= MAX_PROMPTS, f"{args.prompts} has {len(prompts)} prompts. Give at most {MAX_PROMPTS}.")
    _check_output(args.output)
    overrides = [*_small_size(compose(args.overrides)), *args.overrides, "progress=false"]
    settings = compose(overrides)
    require(
        settings.reuse["_target_"].endswith(".NoReuse"),
        "calibrate chooses the reuse policy. Leave out reuse= and preset=.",
    )
    require(settings.seed >= 0, "calibrate compares runs of the same seeds. Give a seed of 0 or more.")
    from inference.engine.arguments import make_request
    from inference.engine.pipeline import Pipeline
    from inference.evaluation.plan_search import Trial, cheapest_plan

    for prompt in prompts:
        make_request(settings, prompt)
    size = f"{settings.width}x{settings.height}, {settings.num_frames} frames, {settings.num_inference_steps} steps"
    described = f"{settings.model.name} at {size}, {len(prompts)} prompts"
    print(f"Making references: {described}", flush=True)
    pipe = Pipeline(settings, overrides=overrides)
    trial = Trial(pipe, prompts, settings.seed)

    def measure(plan: "Counts") -> tuple[float, float]:
        score = trial.score(pipe.variant(*_forecast(plan)))
        print(_row(str(list(plan)), score), flush=True)
        return score.chunk_runs, score.worst_psnr if args.worst else score.mean_psnr

    stages = settings.geometry.chunks_in_flight
    plan = cheapest_plan(measure, args.psnr, stages, settings.num_inference_steps // stages)
    report = ["On seeds that the search did not use:"]
    report += _on_other_seeds(Trial(pipe, prompts, settings.seed + len(prompts)), plan)
    print("", *report, sep="\n")

    comments = "".join(f"# {line}\n" for line in [f"Calibrated for {args.psnr:g} dB on {described}.", *report])
    config = compose(_forecast(plan)).reuse
    args.output.parent.mkdir(parents=True, exist_ok=True)
    args.output.write_text(comments + "".join(f"{key}: {value}\n" for key, value in config.items()), encoding="utf-8")
    folder = args.output.resolve().parent.parent
    where = "" if folder == Path.cwd() else f'"hydra.searchpath=[{quoted(folder)}]" '
    print(f"\nWrote {args.output}. Use it with: {where}reuse={args.output.stem}")
