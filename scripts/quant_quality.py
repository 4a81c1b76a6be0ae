"""Each scheme's PSNR against bf16 on nano, and its prompt following, on prompts that calibration has not seen.

python -m scripts.quant_quality [--clips 48] [--steps 16] [--tuning] [OVERRIDE ...]
"""

import argparse
import random

import numpy as np

import inference
from inference.evaluation.metrics import paired_interval, psnr
from inference.nano.checker import following
from inference.nano.scenes import moving_captions
from inference.quant.options import calibration_prompts

TUNING_PROMPTS = 18
"""Of the unseen prompts, those kept for trying changes to a scheme. Reports use the others."""
ROWS = ("model.dtype=float32", "quant=fp8", "quant=int8", "quant=int4")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", default=ROWS, metavar="OVERRIDE", help="a row each; spaces join several")
    parser.add_argument("--clips", type=int, default=48)
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--tuning", action="store_true", help="use the prompts that are kept for tuning")
    args = parser.parse_intermixed_args()

    exact = inference.load("model.dtype=bfloat16", "progress=false", f"num_inference_steps={args.steps}")
    unseen = sorted(set(moving_captions()) - set(calibration_prompts(exact.settings)))
    random.Random(0).shuffle(unseen)
    pool = unseen[:TUNING_PROMPTS] if args.tuning else unseen[TUNING_PROMPTS:]
    cases = [(pool[index % len(pool)], index + 1000 * args.tuning) for index in range(args.clips)]

    print("| Setting | Mean PSNR (95% interval) | Worst clip | Prompt following |\n|---|---|---|---|")
    references: list[np.ndarray] = []
    for row in ("", *args.rows):
        pipe = exact.variant(*row.split())
        clips = [np.asarray(pipe(prompt, seed=seed).frames) for prompt, seed in cases]
        followed = np.mean([following(clip, prompt) or 0 for clip, (prompt, _) in zip(clips, cases, strict=True)])
        if row:
            values = [psnr(clip, reference) for clip, reference in zip(clips, references, strict=True)]
            mean, low, high = paired_interval(values)
            print(f"| `{row}` | {mean:.1f} dB ({low:.1f} to {high:.1f}) | {min(values):.1f} | {followed:.1%} |")
        else:
            references = clips
            print(f"| bf16 | | | {followed:.1%} |")


if __name__ == "__main__":
    main()
