"""Generate a video from a prompt, with or without an image or a video to continue."""

import argparse
import os
import re
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from inference.errors import require

if TYPE_CHECKING:
    from inference.engine.generation import Generation
    from inference.engine.request import Prompt


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", nargs="?", help="what the video shows; taken as plain text")
    parser.add_argument("overrides", nargs="*", metavar="OVERRIDE", help="such as num_frames=96 or preset=fast")
    parser.add_argument("-o", "--output", type=Path, default=Path("out.mp4"), help="default: out.mp4")
    prefix = parser.add_mutually_exclusive_group()
    prefix.add_argument("--image", type=Path, help="the video's first frame")
    prefix.add_argument("--video", type=Path, help="a clip to continue from its end")
    parser.add_argument("--prompts", type=Path, help="in place of the prompt, a file of lines 'SECONDS PROMPT'")
    parser.add_argument("--resume", action="store_true", help="carry on from the state that a stopped run saved")


def run(args: argparse.Namespace) -> None:
    from inference.media.prompts import read_cues

    if args.prompts is not None:
        prompt, overrides = read_cues(args.prompts), [*filter(None, [args.prompt]), *args.overrides]
    else:
        prompt, overrides = args.prompt, args.overrides
        require(
            prompt is not None and not re.fullmatch(r"\+*[a-z_.]+=\S*", prompt),
            'The prompt is missing. Put it before the overrides: magiflow generate "a red circle moves right".',
        )
    generate(prompt, args.output, overrides, resume=args.resume, image=args.image, video=args.video)


def _write(generation: "Generation", output: Path, state: Path, inputs: dict[str, Any]) -> None:
    from inference.engine.record import record_text
    from inference.media.writer import open_writer

    settings = generation.request.settings
    writer = open_writer(output, settings.fps, settings.geometry.chunk_pixel_frames)
    try:
        with writer:
            for frames in generation:
                writer.write(frames)
            writer.record = record_text(generation.record | {name: str(path) for name, path in inputs.items() if path})
    except BaseException:
        if writer.frames_written:
            print(f"The first {writer.frames_written} frames are in {writer.partial_path}.", file=sys.stderr)
        if state.exists():
            print("Repeat the command with --resume to carry on.", file=sys.stderr)
        raise
    stats = generation.stats
    print(f"{output}: {writer.frames_written} frames, {stats['chunk_runs']:g} chunk runs, {stats['seconds']:.1f} s")


def generate(
    prompt: "Prompt", output: Path, overrides: Sequence[str], resume: bool = False, **inputs: Any
) -> "Generation":
    """Stream a video into `output`, with its record beside it. `inputs` are `image` and `video`."""
    from inference.config.compose import compose
    from inference.media.files import claimed
    from inference.media.writer import check_writable

    settings = compose(overrides)
    check_writable(output)
    with claimed(output) if os.environ.get("RANK", "0") == "0" else nullcontext():
        state = output.with_name(output.name + ".resume")
        require(
            state.exists() or not resume,
            f"There is no saved state at {state}. Check -o, or leave out --resume to start afresh.",
        )
        require(
            resume or not state.exists(),
            f"A stopped run saved its state in {state}. Add --resume to carry on, or delete it to start afresh.",
        )
        from inference.engine.pipeline import Pipeline

        pipe = Pipeline(settings, overrides=overrides)
        generation = pipe.stream(prompt, resume=state, **inputs)
        if pipe.parallel.rank == 0:
            _write(generation, output, state, inputs)
        else:
            for _ in generation:
                pass
        if generation.resume is not None:
            generation.resume.discard()
        return generation
