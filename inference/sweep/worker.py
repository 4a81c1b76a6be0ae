"""Generating and measuring, in whichever process a launcher chooses."""

import contextlib
import io
import itertools
import math
import tempfile
import warnings
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from inference.engine.pipeline import Pipeline
from inference.engine.stage_cache import StageCache
from inference.errors import InputError, MagiflowWarning, require
from inference.evaluation.metrics import frame_errors, psnr_from_errors, ssim
from inference.media.writer import VideoWriter
from inference.reuse.policy import NoReuse
from inference.sweep.earlier import chunk_frames
from inference.sweep.folder import Folder, Json, is_whole, write_file
from inference.sweep.metrics import COSTS, load_metrics
from inference.sweep.setting import Case, Entry, Setting, digest
from inference.sweep.tokens import kept_picture
from inference.sweep.work import step_counts
from inference.sweep.worlds import recall_world, world_of

KEY_FRAME_EVERY = 8
"""The report's player seeks to every frame that it shows, and a seek decodes from the key frame before."""
WARM_UP_CHUNKS = 2


def describe(error: BaseException) -> str:
    return str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"


def _arguments(setting: Setting, case: Case) -> dict[str, Any]:
    if case.clip is None:
        return {"prompt": case.prompt, "seed": case.seed, **case.files}
    arguments = recall_world(setting.settings.model.name).recall_clip(case.clip).arguments
    return {"prompt": case.prompt, "video": arguments["video"], "seed": arguments["seed"] + case.seed}


def _encoded(frames: np.ndarray, fps: float) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        with VideoWriter(path := Path(folder, "video.mp4"), fps, KEY_FRAME_EVERY) as writer:
            writer.write(frames)
        return path.read_bytes()


def _stored_frames(path: Path) -> np.ndarray | None:
    """None if the file is missing or damaged."""
    try:
        with path.open("rb") as file, np.load(file) as stored:
            return np.asarray(stored["frames"])
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error):
        return None


class Worker:
    """Keeps the stages from one job to the next."""

    def __init__(self, folder: Folder, metrics: Sequence[str]) -> None:
        self.folder, self.metrics, self.stages = folder, load_metrics(metrics), StageCache()
        self._warm: str | None = None
        self._encoders: set[str] = set()

    def encode(self, setting: Setting, prompts: Sequence[str]) -> None:
        """Put all the prompts in the text encoder's cache, with one load of it."""
        if (encoder := digest(setting.config["model"]["text_encoder"])) not in self._encoders:
            self._encoders.add(encoder)
            # A failure comes again in `run`, which stores it with the video that it costs.
            with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore", category=MagiflowWarning):
                Pipeline(setting.settings, stages=self.stages).encode_prompts(list(prompts))

    def run(self, entry: Entry, case: Case) -> Json:
        """Store the result. A failure is a result too, and keeps what an earlier run measured."""
        result = (self.folder.result(entry.id, case.id) or case.empty_result()) | {"error": None}
        if not self.folder.lacks(entry, case, self.metrics):  # a job that is requeued carries on where it stopped
            return result
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", MagiflowWarning)  # given by the checks, or a column of the results
                self._measure(entry, case, result)
        except Exception as error:
            result["error"] = describe(error)
        self.folder.store(entry.id, case.id, result)
        return result

    def _warm_up(self, setting: Setting, case: Case) -> None:
        """A short call, so that loading, compiling and first-call costs are in no result's seconds."""
        if self._warm != setting.id:
            short = replace(setting.settings, num_inference_steps=step_counts(setting.settings)[0])
            chunks = Pipeline(short, stages=self.stages, reuse=NoReuse()).stream(**_arguments(setting, case))
            list(itertools.islice(chunks, WARM_UP_CHUNKS))
            self._warm = setting.id

    def _generate(self, entry: Entry, case: Case, result: Json) -> np.ndarray:
        """By `stream`, as `magiflow generate` does, so that the report's command gives these frames."""
        self._warm_up(entry.setting, case)
        settings, arguments = entry.setting.settings, _arguments(entry.setting, case)
        generation = Pipeline(settings, stages=self.stages).stream(**arguments)
        chunks = [chunk for chunk in generation if len(chunk)]
        frames, given, stats = np.concatenate(chunks), generation.job.given.pixels, generation.stats
        shown = np.concatenate([given, frames]) if "video" in arguments and given is not None else frames
        write_file(self.folder.file(entry.id, case.id, ".mp4"), video := _encoded(shown, settings.fps))
        if (kept := generation.kept_tokens) is not None and len(kept):
            write_file(
                self.folder.file(entry.id, case.id, ".png"), kept_picture(kept, shown, settings.geometry.pixel_frames)
            )
        if entry.is_reference:
            np.savez_compressed(data := io.BytesIO(), frames=frames)
            write_file(self.folder.file(entry.id, case.id, ".npz"), data.getvalue())
        result["values"] |= {name: stats[name] for name in COSTS}
        result |= {"starved_chunks": len(stats["starved_chunks"]), "chunk_frames": list(map(len, chunks))}
        result["video_bytes"] = len(video)
        return frames

    def _frames(self, entry: Entry, case: Case, result: Json) -> tuple[np.ndarray, np.ndarray]:
        """The entry's and its reference's."""
        exact = entry.reference_entry
        path = self.folder.file(exact.id, case.id, ".npz")
        if entry.is_reference:
            whole = "psnr" in result["values"] and is_whole(path.with_suffix(".mp4"), result)
            frames = _stored_frames(path) if whole else None
            frames = self._generate(entry, case, result) if frames is None else frames
            return frames, frames
        require(path.exists(), "Its reference failed.")
        frames = self._generate(entry, case, result)
        reference = _stored_frames(path)  # only now, so that it is not in the peak memory
        if reference is None:
            path.unlink(missing_ok=True)
            self.run(exact, case)
            reference = _stored_frames(path)
        if reference is None:
            raise InputError("Its reference failed.")
        return frames, reference

    def _measure(self, entry: Entry, case: Case, result: Json) -> None:
        (frames, reference), values = self._frames(entry, case, result), result["values"]
        errors = frame_errors(frames, reference)
        ends = itertools.accumulate(chunk_frames({"config": entry.setting.config}, result), initial=0)
        values["psnr"] = psnr_from_errors(errors)
        values["ssim"] = 1.0 if entry.is_reference else ssim(frames, reference)
        result["psnr_by_chunk"] = [psnr_from_errors(errors[start:end]) for start, end in itertools.pairwise(ends)]
        result["psnr_by_frame"] = [round(psnr_from_errors([error]), 1) for error in errors]
        world = world_of(entry.setting.settings.model.name)
        if world and case.clip is not None:
            values["recall"] = float(world.recall_clip(case.clip).recalled(frames))
        elif world:
            values["following"] = world.following(frames, case.prompt)
        for column, metric in self.metrics.items():
            try:
                value = metric(frames.copy(), reference.copy(), case.prompt)
                values[column] = None if value is None or not math.isfinite(value) else float(value)
            except Exception as error:
                result["error"] = f"The metric {column} failed. {describe(error)}"
