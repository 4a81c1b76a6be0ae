"""Generate a video from a prompt, with or without an image or a video to continue."""

import argparse
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from inference.errors import MagiflowWarning, require

if TYPE_CHECKING:
    from inference.core.settings import Settings
    from inference.engine.session import Session
    from inference.job import Prompt

OVERRIDE = re.compile(r"\+*[a-z_][\w.]*=\S*|negative_prompt=.*|~[a-z_][\w.]*", re.DOTALL)
NO_PROMPT = 'The prompt is missing. Put it before the overrides: magiflow generate "a red circle moves right".'


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", nargs="?", help="what the video shows; taken as plain text")
    parser.add_argument("overrides", nargs="*", metavar="OVERRIDE", help="such as seconds=4, size=480p or preset=fast")
    parser.add_argument(
        "-o", "--output", type=Path, help="an .mp4, a .gif, or a folder for PNG frames; default: out.mp4"
    )
    prefix = parser.add_mutually_exclusive_group()
    prefix.add_argument("--image", type=Path, help="the video's first frame")
    prefix.add_argument("--video", type=Path, help="a clip to continue from its end")
    parser.add_argument("--join", action="store_true", help="write the clip and its continuation as one video")
    parser.add_argument("--prompts", type=Path, help="in place of the prompt, a file of lines 'SECONDS PROMPT'")
    parser.add_argument("--batch", type=Path, metavar="FILE", help="a video for each prompt and seed, in the folder -o")
    parser.add_argument("--like", type=Path, metavar="RECORD", help="repeat a run from its out.mp4.json")
    parser.add_argument("--resume", action="store_true", help="carry on from the state that a stopped run saved")


def run(args: argparse.Namespace) -> None:
    from inference.media.prompts import read_cues

    prompt, overrides = args.prompt, args.overrides
    if prompt is not None and (args.prompts or args.batch or OVERRIDE.fullmatch(prompt)):
        require(
            "=" in prompt or prompt.startswith("~"),
            f"The prompts come from the file, and {prompt[:60]!r} is no override. Leave it out, or put it in the file.",
        )
        prompt, overrides = None, [prompt, *overrides]
    if args.batch is not None:
        from inference.cli.batch import run_batch

        for flag in ("image", "video", "join", "prompts", "like"):
            require(
                not getattr(args, flag), f"--batch does not take --{flag}. A .jsonl file can name images and clips."
            )
        require(args.output, "--batch needs a folder to write in. Add -o FOLDER.")
        return run_batch(args.batch, args.output, overrides)
    prompt = prompt if args.prompts is None else read_cues(args.prompts)
    inputs = {name: getattr(args, name) for name in ("image", "video") if getattr(args, name)}
    output = args.output or Path("out.mp4")
    if args.like is not None:
        _replay(args.like, prompt, output, overrides, args.resume, args.join, inputs)
    else:
        require(prompt is not None, NO_PROMPT)
        generate(prompt, output, overrides, args.resume, args.join, **inputs)


def _replay(
    path: Path,
    prompt: "Prompt | None",
    output: Path,
    overrides: Sequence[str],
    resume: bool,
    join: bool,
    inputs: Mapping[str, Path],
) -> None:
    from inference.config.compose import key_of
    from inference.config.replay import replay
    from inference.config.revisions import pinned
    from inference.engine.record_file import read_record, recorded_cues, recorded_input, warn_of_idle_edits
    from inference.media.writer import record_path

    path = record_path(path) if path.suffix.lower() in (".mp4", ".gif") or path.is_dir() else path
    record = read_record(path)
    settings, all_overrides = replay(pinned(record["config"], record["revisions"]), overrides, record["overrides"])
    warn_of_idle_edits(record, [*map(key_of, overrides), *(["prompt"] if prompt else [])])
    prompt = recorded_cues(record) if prompt is None else prompt
    require(prompt != [], "The record was made from prompt_embeds. Give a prompt.")
    replaced = {key_of(override).split(".")[0] for override in overrides} | {"image", "video", "prefix_latents"}
    if lost := sorted({*record["objects"], *record["from_memory"]} - replaced):
        message = f"The record cannot hold the {' or '.join(lost)} given in Python, so this video may differ."
        warnings.warn(message, MagiflowWarning, stacklevel=2)
    inputs = inputs or recorded_input(record, path.parent)
    join = join or bool(record["join"] and "video" in inputs)
    arguments = {**inputs, "endless": True} if record["endless"] else inputs
    _generate(prompt, output, settings, all_overrides, resume, join, arguments, record["weights"])


def _generate(
    prompt: "Prompt",
    output: Path,
    settings: "Settings",
    overrides: Sequence[str],
    resume: bool,
    join: bool,
    inputs: Mapping[str, Any],
    recorded_weights: Mapping[str, str],
) -> "Session":
    from inference.cli.writing import claim, say, state_folder, write
    from inference.engine.identity import differences
    from inference.media.writer import check_writable

    require(inputs.get("video") or not join, "--join needs a clip. Add --video, or leave it out.")
    check_writable(output)
    state = state_folder(output)
    with claim(output):
        require(
            state.exists() or not resume,
            f"There is no saved state at {state}. Check -o, or leave out --resume to start afresh.",
        )
        require(
            resume or not state.exists(),
            f"A stopped run saved its state in {state}. Add --resume to carry on, or delete it to start afresh.",
        )
        from inference.engine.pipeline import Pipeline

        session = Pipeline(settings, overrides=overrides).stream(prompt, resume=state, **inputs)
        for change in differences(recorded_weights, session.stages.weights, "weights"):
            warnings.warn(f"Since the record, {change}.", MagiflowWarning, stacklevel=2)
        try:
            write(session, output, inputs["video"] if join else None)
        except BaseException:
            if state.exists():
                say("Repeat the command with --resume to carry on.")
            raise
    return session


def generate(
    prompt: "Prompt", output: Path, overrides: Sequence[str], resume: bool = False, join: bool = False, **inputs: Any
) -> "Session":
    """Stream a video into `output`, with its record beside it. `inputs` are `image` and `video`."""
    from inference.config.compose import compose

    return _generate(prompt, output, compose(overrides), overrides, resume, join, inputs, {})
