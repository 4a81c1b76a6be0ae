"""Useful FLOP/s of layers of the 4.5B's width in the real sampler, as a share of the CPU's best bf16 product.

python -m scripts.benchmark_layers [OVERRIDE ...]
"""

import torch

from scripts.timing import add_timer, arguments, print_table, product_speed, random_pipeline, random_prompt, seconds

SETTINGS = (
    "model=magi_4.5b_distill",
    "model.shape.num_layers=4",
    "height=192",
    "width=192",
    "num_frames=96",
    "num_inference_steps=4",
    "device=cpu",
)
SQUARE_SIDES = (1024, 2048, 4096)


def main() -> None:
    parser = arguments(__doc__)
    add_timer(parser)
    args = parser.parse_intermixed_args()
    with random_pipeline([*SETTINGS, *args.overrides]) as pipe:
        shape, tokens = pipe.settings.geometry, pipe.settings.chunk_tokens
        width, mlp = shape.width, shape.mlp_width
        products = [(tokens, width, mlp), (tokens, mlp, width), *((side,) * 3 for side in SQUARE_SIDES)]
        prompt = random_prompt(shape.text_channels)
        pipe.stream(prompt_embeds=prompt).sampler.advance()  # brings the mapped weights into memory
        sampler = pipe.stream(prompt_embeds=prompt).sampler
        spent, speeds = 0.0, []
        while not sampler.done:  # the products are timed between the steps, so both meet the same machine
            spent += seconds(sampler.advance, args.timer)
            speeds += [(product_speed(*sides, args.timer, repeats=1), sides) for sides in products]
    useful, (best, sides) = sampler.flops / spent, max(speeds)
    print_table(
        ["Threads", "Tokens a chunk", "Chunk runs", "Useful GFLOP/s", "Best product, GFLOP/s", "Share"],
        [
            [
                torch.get_num_threads(),
                tokens,
                f"{sampler.tally.chunk_runs:g}",
                f"{useful / 1e9:.0f}",
                f"{best / 1e9:.0f} ({'x'.join(map(str, sides))})",
                f"{useful / best:.0%}",
            ]
        ],
    )


if __name__ == "__main__":
    main()
