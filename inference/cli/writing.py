"""Streams the video that a command asks for into its file, with its record and its saved state."""

import itertools
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Self

import numpy as np

from inference.config.shorthand import asks_for_length, chosen, expanded, within_source
from inference.core.settings import Settings
from inference.engine.identity import differences
from inference.errors import require, warn_if
from inference.media.files import claimed
from inference.media.outputs import STANDARD_OUTPUT, check_writable, record_path, repair, require_no_input
from inference.media.ownership import require_own
from inference.media.video import clip_length, frame_rate, iter_clip, open_video, read_sound
from inference.media.writer import open_writer, stream_mp4

if TYPE_CHECKING:
    from inference.engine.pipeline import Pipeline
    from inference.engine.session import Session


@dataclass(frozen=True)
class Request:
    """A request describes the video that a command makes, whether it was typed or read from a record."""

    settings: Settings
    overrides: Sequence[str]
    arguments: dict[str, Any]
    """The arguments of `pipe.stream`: the prompt, and perhaps `image`, `video` or `endless`."""
    join: bool = False
    sources: Sequence[Path | None] = ()
    """The files from which the request was read. Like its image or clip, they are never replaced."""
    recorded_weights: Mapping[str, str] = field(default_factory=dict)
    names_weights: bool = False
    """Whether the command chooses weights itself. Only then may they differ from the recorded ones."""


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(text: str) -> None:
    if is_first_rank():
        print(text, file=sys.stderr)


def claim(output: Path) -> AbstractContextManager[None]:
    return claimed(output) if is_first_rank() else nullcontext()


@contextmanager
def reserved(output: Path, inputs: Iterable[Path | None], overwrite: bool) -> Iterator[None]:
    """Keep other runs from this output, after making sure that writing it loses nothing."""
    check_writable(output)
    with claim(output):
        repair(output)
        require_no_input(output, inputs)
        if not overwrite:
            require_own(output)
        yield


def state_folder(output: Path) -> Path:
    return output.with_name(output.name + ".resume")


def default_output(resume: bool) -> Path:
    """Return the first free name of out.mp4, out-2.mp4 and so on. To resume, return the one that was stopped last."""
    states = [state for state in Path().glob("out*.resume") if re.fullmatch(r"out(-\d+)?\.mp4", state.stem)]
    if resume and states:
        return Path(max(states, key=os.path.getmtime).stem)
    output, number = Path("out.mp4"), 1
    while os.path.lexists(output) or os.path.lexists(record_path(output)):
        repair(output)  # its record may still be waiting, with the only copy of a drawn seed
        number += 1
        output = Path(f"out-{number}.mp4")
    return output


def expected_seconds(settings: Settings, overrides: Iterable[str], video: Path | None) -> float:
    """Return the length over which prompts take equal turns. By default a restyled video has its source's."""
    if video is not None and settings.strength is not None:
        settings = within_source(settings, clip_length(video, settings.fps), asks_for_length(settings, overrides))
    return settings.num_frames / settings.fps


@dataclass(frozen=True)
class Clip:
    """A file of which the output keeps more than its end: one that `--join` puts first, or one that is restyled."""

    path: Path
    is_joined: bool
    sound: IO[bytes] | None

    @classmethod
    def of_call(cls, arguments: Mapping[str, Any], settings: Settings, output: Path, join: bool = False) -> Self | None:
        """Open a call's `video` if the output keeps more than its end, so that bad sound is refused at once."""
        prompt, video = arguments["prompt"], arguments.get("video")
        restyles = settings.strength is not None or (not isinstance(prompt, str) and prompt[0].strength is not None)
        require(
            not (join and restyles),
            "--join puts a clip before its continuation, and a restyled clip has none. Leave out --join or strength.",
        )
        return cls.open(Path(video), settings, output, join) if video and (join or restyles) else None

    @classmethod
    def open(cls, path: Path, settings: Settings, output: Path, is_joined: bool = True) -> Self:
        """Read the clip's sound, and tell the user of all that the output will not keep."""
        stream, fps = open_video(path), frame_rate(path)
        width, height = stream.shown_size
        settings = expanded(settings, stream.shown_size)
        changes = []
        if width * settings.height != height * settings.width:
            changes.append("cropped" if settings.fit == "crop" else "stretched")
        if (width, height) != (settings.width, settings.height):
            changes.append(f"resized from {width}x{height} to {settings.width}x{settings.height}")
        if abs(fps - settings.fps) > 0.5:
            changes.append(f"resampled from {fps:.3g} to {settings.fps:g} fps")
        if changes:
            say(f"note: in '{output}', the clip is {' and '.join(changes)}. '{path}' itself is not changed.")
        silent = "standard output" if output == STANDARD_OUTPUT else {".gif": "a GIF"}.get(output.suffix.lower())
        if stream.has_sound and silent:
            say(f"note: {silent} has no sound, so that of '{path}' is left out. An mp4 or a folder keeps it.")
        return cls(path, is_joined, None if silent else read_sound(path, settings.fps))

    def chunks(self, settings: Settings) -> Iterator[np.ndarray]:
        """Yield the frames that come before the generated ones."""
        if self.is_joined:
            frames = iter_clip(self.path, settings.height, settings.width, settings.fps, settings.fit)
            while chunk := list(itertools.islice(frames, settings.geometry.chunk_pixel_frames)):
                yield np.stack(chunk)


def _summary(session: "Session", frames: int) -> str:
    stats = session.stats
    return f"{frames} frames, {stats['chunk_runs']:g} chunk runs, {stats['seconds']:.1f} s"


def _write_to_pipe(session: "Session", chunks: Iterable[np.ndarray]) -> None:
    settings = session.job.settings
    frames = stream_mp4(chunks, settings.fps, settings.geometry.chunk_pixel_frames, sys.stdout.buffer)
    say(f"{_summary(session, frames)}, with seed={settings.seed}")


def _write(session: "Session", chunks: Iterable[np.ndarray], output: Path, overwrite: bool, clip: Clip | None) -> None:
    settings = session.job.settings
    writer = open_writer(output, settings.fps, settings.geometry.chunk_pixel_frames)
    writer.sound = None if clip is None else clip.sound
    try:
        with writer:
            for frames in chunks:
                writer.write(frames)
            writer.record = session.record | ({"join": True} if clip and clip.is_joined else {})
            if not overwrite:
                require_own(output)  # a long run leaves the user time to put something there
    except BaseException:
        if writer.frames_written and writer.partial_path.exists():
            say(f"The first {writer.frames_written} frames are in {writer.partial_path}.")
        raise
    print(f"{output}: {_summary(session, writer.frames_written)}")


def write(session: "Session", output: Path, overwrite: bool, clip: Clip | None) -> None:
    """Run the session to its end, and write its video. Every rank calls this, and the first writes."""
    settings = session.job.settings
    for note in chosen(settings):
        say(f"note: {note}")
    chunks = itertools.chain(clip.chunks(settings) if clip else (), session)
    if session.stages.weights.parallel.rank:
        for _ in session:
            pass
    elif output == STANDARD_OUTPUT:
        _write_to_pipe(session, chunks)
    else:
        _write(session, chunks, output, overwrite, clip)
    require(not session.source_failure, f"'{output}' has only the part of the video that its source could be read for.")
    if session.resume is not None:
        session.resume.discard()


def _require_recorded_weights(request: Request, pipe: "Pipeline") -> None:
    """Refuse a replay whose weights have changed by themselves. None are loaded for that."""
    now = pipe.weights.fingerprints(pipe.check(**request.arguments))
    changes = " and ".join(differences(request.recorded_weights, now, "weights"))
    require(
        request.names_weights or not changes,
        f"Since the record, {changes}, so it would make another video. Restore the files, or accept them by naming "
        f"them, as with model={request.settings.model.name} or model.weights=PATH.",
    )
    warn_if(changes, f"Since the record, {changes}.")


def _stream(request: Request, output: Path, state: Path | None, overwrite: bool) -> "Session":
    clip = Clip.of_call(request.arguments, request.settings, output, request.join)
    from inference.engine.pipeline import Pipeline

    pipe = Pipeline(request.settings, overrides=request.overrides)
    if request.recorded_weights:
        _require_recorded_weights(request, pipe)
    session = pipe.stream(resume=state, **request.arguments)
    try:
        write(session, output, overwrite, clip)
    except BaseException:
        if state is not None and state.exists():
            say("Repeat the command with --resume to carry on.")
        raise
    return session


def generate(request: Request, output: Path | None, resume: bool, overwrite: bool) -> "Session":
    """Stream a video into `output`, with its record beside it."""
    clip = request.arguments.get("video")
    require(clip or not request.join, "--join needs a clip. Add --video, or leave it out.")
    if output == STANDARD_OUTPUT:
        require(not resume, "A video on standard output saves no state. Leave out --resume, or write to a file.")
        require(not sys.stdout.isatty(), "-o - would write the video to the terminal. Pipe it, as in `| ffplay -`.")
        return _stream(request, output, None, overwrite)
    output = output or default_output(resume)
    with reserved(output, [*map(request.arguments.get, ("video", "image", "last_image")), *request.sources], overwrite):
        state = state_folder(output)
        require(
            state.exists() or not resume,
            f"There is no saved state at {state}. Check -o, or leave out --resume to start afresh.",
        )
        require(
            resume or not state.exists(),
            f"A stopped run saved its state in {state}. Add --resume to carry on, or delete it to start afresh.",
        )
        return _stream(request, output, state, overwrite)
