"""Generate a video from a prompt, with or without an image or a video to continue."""

import argparse
import re
from dataclasses import replace
from pathlib import Path

from inference.errors import require

OVERRIDE = re.compile(r"\+*[a-z_][\w.]*=\S*|negative_prompt=.*|~[a-z_][\w.]*", re.DOTALL)
NO_PROMPT = 'The prompt is missing. Put it before the overrides: magiflow generate "a red circle moves right".'
OVERWRITE_HELP = "replace a file that magiflow did not write, or that was edited since; never an input"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", nargs="?", help="what the video shows; taken as plain text")
    parser.add_argument("overrides", nargs="*", metavar="OVERRIDE", help="such as seconds=4, size=480p or preset=fast")
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        help="an .mp4, .mov, .webm, .mkv or .gif, a folder for PNGs, or - for standard output; default: out.mp4",
    )
    parser.add_argument("--overwrite", action="store_true", help=OVERWRITE_HELP)
    prefix = parser.add_mutually_exclusive_group()
    prefix.add_argument("--image", type=Path, help="the video's first frame")
    prefix.add_argument("--video", type=Path, help="a clip to continue from its end, or with strength= to restyle")
    parser.add_argument("--last-image", type=Path, help="on SkyReels-V2, the picture that the video ends on")
    parser.add_argument("--join", action="store_true", help="write the clip and its continuation as one video")
    parser.add_argument("--prompts", type=Path, help="in place of the prompt, a file of timed prompts")
    parser.add_argument("--batch", type=Path, metavar="FILE", help="a video for each prompt and seed, in the folder -o")
    parser.add_argument("--like", type=Path, metavar="RECORD", help="repeat a run from its out.mp4.json")
    parser.add_argument("--resume", action="store_true", help="carry on from the state that a stopped run saved")


def run(args: argparse.Namespace) -> None:
    from inference.cli.batch import run_batch
    from inference.cli.like import replayed
    from inference.cli.writing import Request, expected_seconds, generate
    from inference.config.compose import compose, key_of
    from inference.media.outputs import STANDARD_OUTPUT
    from inference.media.prompts import read_shot

    prompt, overrides = args.prompt, args.overrides
    if prompt is not None and (args.prompts or args.batch or OVERRIDE.fullmatch(prompt)):
        require(
            "=" in prompt or prompt.startswith("~"),
            f"The prompts come from the file, and {prompt[:60]!r} is no override. Leave it out, or put it in the file.",
        )
        prompt, overrides = None, [prompt, *overrides]
    if args.batch is not None:
        for flag in ("image", "video", "join", "prompts", "like"):
            is_given = getattr(args, flag)
            require(not is_given, f"--batch does not take --{flag}. A .jsonl file can name images and clips.")
        require(not args.last_image, "--batch does not take --last-image. Run generate once for each such video.")
        require(args.output and args.output != STANDARD_OUTPUT, "--batch needs a folder to write in. Add -o FOLDER.")
        return run_batch(args.batch, args.output, overrides, args.overwrite)
    shot = args.prompts and read_shot(args.prompts)
    source = args if args.image or args.video or not shot else shot  # what is typed replaces the file's
    inputs = {name: getattr(source, name) for name in ("image", "video") if getattr(source, name)}
    prompt = shot.prompt if shot else prompt
    if args.like is not None:
        request = replayed(args, prompt, inputs, overrides)
    else:
        require(prompt is not None, NO_PROMPT)
        arguments = {"prompt": prompt, "last_image": args.last_image, **inputs}
        request = Request(compose(overrides), overrides, arguments, args.join, [args.prompts])
    cues = request.arguments["prompt"]
    if shot:  # prompts that take equal turns get their times only once the length is known
        cues = shot.lasting(expected_seconds(request.settings, request.overrides, request.arguments.get("video"))).cues
    if not isinstance(cues, str):  # the first cue's own seed or strength would hide one that is typed
        typed = {"seed", "strength"} & set(map(key_of, overrides))
        request.arguments["prompt"] = [replace(cues[0], **dict.fromkeys(typed)), *cues[1:]]
    generate(request, args.output, args.resume, args.overwrite)
