"""Scoring one video as its chunks arrive. Only numbers are kept, so a long video takes no more memory."""

import contextlib
import math
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from inference.errors import InputError, require
from inference.evaluation.meter import mean_of_known
from inference.evaluation.metrics import frame_errors, frame_ssim, psnr_from_errors
from inference.evaluation.motion import MotionMeter
from inference.sweep.folder import Json
from inference.sweep.metrics import Metrics, takes_chunks
from inference.sweep.setting import Case, Entry
from inference.sweep.sources import is_users
from inference.sweep.storage import Spool
from inference.sweep.worlds import world_of

SHORT_FRAMES = 240
"""A built-in model's video of one prompt is judged whole up to this length. Any other gets the mean of its chunks."""
MOTION_STRIDE = 5
"""Optical flow is slow, so `reference=none` samples it in a longer video. A latent frame's four all get their turn."""


class Chunk(NamedTuple):
    """A chunk is the video's `frames[start:stop]`, which were made under `prompt`."""

    start: int
    stop: int
    prompt: str


def note_failure(result: Json, error: Exception, subject: str = "") -> None:
    """Add the error to the result. One that is no refusal gets its traceback, and the line of the user's own code."""
    text = str(error)
    if not isinstance(error, InputError):
        own = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users(frame.filename)]
        place = f" ({Path(own[-1].filename).name}, line {own[-1].lineno})" if own else ""
        text = f"{type(error).__name__}: {error}{place}"
        result["traceback"] = (result.get("traceback") or "") + "".join(traceback.format_exception(error))
    result["error"] = " ".join(filter(None, [result.get("error"), subject, text]))


def _stored(value: float) -> float | None:
    """Return the value as JSON can hold it."""
    return float(value) if math.isfinite(value) else None


def _number(value: Any) -> float:
    return math.nan if value is None else float(value)


class Scorer:
    """Measures one entry's video for one case. A metric that fails does not stop the others.

    With `only_metrics`, the scores that every video gets are left as the result has them.
    """

    def __init__(self, entry: Entry, case: Case, metrics: Metrics, scratch: Path, only_metrics: bool = False) -> None:
        self._entry, self._case, self._settings = entry, case, entry.setting.settings
        self._cues = case.cues(self._settings)
        self._prompts: list[str] = []
        """The prompt that holds from each cue on."""
        for cue in self._cues:
            self._prompts.append(cue.prompt or self._prompts[-1])
        self._compares = entry.compares and not only_metrics
        self._world = None if only_metrics else world_of(self._settings.model.name)
        self._functions = {column: metric.function for column, metric in metrics.items() if not metric.is_built_in}
        self._meters = {column: metric.function() for column, metric in metrics.items() if metric.is_built_in}
        if "motion" in self._meters and not entry.compares and self._settings.num_frames > SHORT_FRAMES:
            self._meters["motion"] = MotionMeter(MOTION_STRIDE)
        self._chunks: list[Chunk] = []
        self._change_frames: list[int] = []
        self._errors: list[float] = []
        self._ssims: list[float] = []
        self._following: list[float] = []
        self._failures: dict[str, Exception] = {}

        is_short = len(self._cues) == 1 and self._settings.num_frames <= SHORT_FRAMES
        self._judges_whole = self._world is not None and (is_short or case.clip is not None)
        self._spool = Spool(scratch) if self._functions or self._judges_whole else None
        self._reference_spool = Spool(scratch) if self._functions and entry.compares else None

    def close(self) -> None:
        for held in (*self._meters.values(), self._spool, self._reference_spool):
            if held is not None:
                held.close()

    @contextlib.contextmanager
    def _noting_failure(self, column: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._failures[column] = error

    def _place(self, frames: int) -> Chunk:
        """Note the next chunk. As in the engine, a prompt takes over at the chunk that starts nearest to its time."""
        start = self._chunks[-1].stop if self._chunks else 0
        middle = start + self._settings.geometry.chunk_pixel_frames / 2
        waiting = self._cues[1 + len(self._change_frames) :]
        if start and waiting and waiting[0].seconds * self._settings.fps < middle:
            self._change_frames.append(start)
        self._chunks.append(Chunk(start, start + frames, self._prompts[len(self._change_frames)]))
        return self._chunks[-1]

    def add(self, frames: np.ndarray, reference: np.ndarray) -> None:
        """Score the next chunk. A reference, or a video that has none, is given as its own `reference`."""
        chunk = self._place(len(frames))
        if self._compares:
            self._errors += frame_errors(frames, reference)
            self._ssims += [1.0] if self._entry.is_reference else map(frame_ssim, frames, reference)
        if self._world is not None and self._case.clip is None:
            self._following.append(_number(self._world.following(frames, chunk.prompt)))
        for column, meter in self._meters.items():
            if column not in self._failures:
                with self._noting_failure(column):
                    for frame, other in zip(frames, reference, strict=True):
                        meter.add(frame, other)
        if self._spool is not None:
            self._spool.add(frames)
        if self._reference_spool is not None:
            self._reference_spool.add(reference)

    def finish(self, result: Json) -> None:
        """Put each metric's number in the result's `values`, and its value for each chunk in `curves`."""
        result["chunk_frames"] = [chunk.stop - chunk.start for chunk in self._chunks]
        if self._change_frames:
            result["changes"] = [[cue.seconds, text] for cue, text in zip(self._cues, self._prompts, strict=True)][1:]
            result["change_frames"] = self._change_frames
        if any(cue.options for cue in self._cues):
            result["cues"] = list(map(asdict, self._cues))
        if self._compares:
            self._finish_comparison(result)
        self._finish_world(result)
        for column, meter in self._meters.items():
            if column not in self._failures:
                with self._noting_failure(column):
                    by_frame = meter.finish()
                    curve = [mean_of_known(by_frame[chunk.start : chunk.stop]) for chunk in self._chunks]
                    _put(result, column, mean_of_known(by_frame), curve)
        for column, function in self._functions.items():
            with self._noting_failure(column):
                _put(result, column, *self._call(function))
        for column, error in self._failures.items():
            note_failure(result, error, f"The metric {column} failed.")

    def _finish_comparison(self, result: Json) -> None:
        result["values"] |= {"psnr": psnr_from_errors(self._errors), "ssim": float(np.mean(self._ssims))}
        result["psnr_by_chunk"] = [psnr_from_errors(self._errors[chunk.start : chunk.stop]) for chunk in self._chunks]
        result["psnr_by_frame"] = [round(psnr_from_errors([error]), 1) for error in self._errors]

    def _finish_world(self, result: Json) -> None:
        if self._world is None:
            return
        if self._spool is None or not self._judges_whole:
            _put(result, "following", mean_of_known(self._following), self._following)
        elif self._case.clip is None:
            whole = self._world.following(self._spool.frames(), self._case.prompt)
            _put(result, "following", _number(whole), self._following)
        else:
            clip = self._world.recall_clip(self._case.clip, self._case.hidden_seconds, self._case.cluttered)
            _put(result, "recall", float(clip.recalled(self._spool.frames())))

    def _call(self, function: Callable[..., Any]) -> tuple[float, list[float]]:
        """Return a user's metric as one number, and as a curve if it gave a value for each chunk."""
        assert self._spool is not None
        reference = None if self._reference_spool is None else self._reference_spool.frames()
        further = {"chunks": tuple(self._chunks)} if takes_chunks(function) else {}
        returned = function(self._spool.frames(), reference, self._case.prompt, **further)
        require(not isinstance(returned, str | bytes | dict), f"It returned {returned!r:.60}. Return numbers.")
        if not isinstance(returned, Iterator) and np.ndim(returned) == 0:
            return _number(returned), []
        curve = [_number(value) for value in returned]
        if len(curve) == 1:
            return curve[0], curve if len(self._chunks) == 1 else []
        require(
            len(curve) == len(self._chunks),
            f"It returned {len(curve)} values for {len(self._chunks)} chunks. Return one number, or take a fourth "
            "argument called chunks and return a value for each of them.",
        )
        return mean_of_known(curve), curve


def _put(result: Json, column: str, value: float, curve: Sequence[float] = ()) -> None:
    result["values"][column] = _stored(value)
    curves = result.setdefault("curves", {})
    curves.pop(column, None)
    if any(map(math.isfinite, curve)):
        curves[column] = [_stored(each) for each in curve]
