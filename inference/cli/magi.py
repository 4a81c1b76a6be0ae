"""Generate with MAGI-1's and FlowCache's own flags and configs."""

import argparse
import os
from pathlib import Path

from inference.cli.generate import OVERWRITE_HELP
from inference.errors import require

CHECKOUT_SPECIAL_TOKENS = Path("example/assets/special_tokens.npz")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config_file", type=Path, required=True, help="a JSON config in MAGI-1's format")
    parser.add_argument("--mode", choices=("t2v", "i2v", "v2v"), default="t2v", help="default: t2v")
    parser.add_argument("--prompt", required=True, help="what the video shows; taken as plain text")
    parser.add_argument("--image_path", type=Path, help="for i2v, the video's first frame")
    parser.add_argument("--prefix_video_path", type=Path, help="for v2v, a clip to continue from its end")
    parser.add_argument("--output_path", type=Path, required=True, help="an mp4 file")
    parser.add_argument("--additional_config", type=Path, help="FlowCache's YAML settings")
    parser.add_argument("--print_peak_memory", action="store_true", help="print the peak memory at the end")
    parser.add_argument("--resume", action="store_true", help="carry on from the state that a stopped run saved")
    parser.add_argument("--overwrite", action="store_true", help=OVERWRITE_HELP)
    parser.add_argument("overrides", nargs="*", metavar="OVERRIDE", help="applied last, such as preset=fast")


def _overrides(args: argparse.Namespace) -> list[str]:
    from inference.families.magi.upstream import flags_in, magi_overrides, read_flowcache

    in_checkout = CHECKOUT_SPECIAL_TOKENS if CHECKOUT_SPECIAL_TOKENS.exists() else None
    special_tokens = os.environ.get("SPECIAL_TOKEN_PATH") or in_checkout
    flowcache = args.additional_config and read_flowcache(args.additional_config)
    translated = magi_overrides(args.config_file, special_tokens, flags_in(os.environ), flowcache)
    return [*translated, "whole_noise=true", *args.overrides]


def run(args: argparse.Namespace) -> None:
    from inference.cli.writing import Request, generate, is_first_rank, say
    from inference.config.compose import compose
    from inference.families.magi.upstream import read_magi_config, unused_settings

    for mode, name in (("i2v", "image_path"), ("v2v", "prefix_video_path")):
        given = getattr(args, name) is not None
        require(given or args.mode != mode, f"--mode {mode} needs --{name}. Add it, or use --mode t2v.")
        require(not given or args.mode == mode, f"--mode {args.mode} does not read --{name}. Use --mode {mode}.")
    overrides = _overrides(args)
    for key, line in unused_settings(read_magi_config(args.config_file)).items():
        if not (key == "cp_size" and "parallel=context" in args.overrides):
            say(f"note: {line}")
    arguments = {"prompt": args.prompt, "image": args.image_path, "video": args.prefix_video_path}
    request = Request(compose(overrides), overrides, arguments, sources=[args.config_file, args.additional_config])
    generation = generate(request, args.output_path, args.resume, args.overwrite)
    if is_first_rank() and args.print_peak_memory:
        stats, device = generation.stats, generation.record["device"]
        print(f"Peak memory on {device}: {stats['peak_memory_bytes'] / 1e9:.2f} GB")
