"""Generating and measuring, in whichever process a launcher chooses."""

import io
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from inference.engine.pipeline import Pipeline
from inference.engine.stage_cache import StageCache
from inference.errors import InputError, MagiflowWarning, require
from inference.evaluation.metrics import psnr, psnr_by_chunk, ssim
from inference.media.writer import encode_mp4
from inference.nano.checker import following
from inference.nano.recall import RecallClip
from inference.reuse.policy import NoReuse
from inference.sweep.folder import Folder, Json, write_file
from inference.sweep.metrics import COSTS, load_metrics
from inference.sweep.setting import Case, Entry, Setting
from inference.sweep.tokens import kept_picture


def describe(error: BaseException) -> str:
    return str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"


def _arguments(case: Case) -> dict[str, Any]:
    if case.clip is None:
        return {"prompt": case.prompt, "seed": case.seed}
    arguments = RecallClip(case.clip).arguments
    return {"prompt": case.prompt, "video": arguments["video"], "seed": arguments["seed"] + case.seed}


class Worker:
    """Keeps the stages from one job to the next."""

    def __init__(self, folder: Folder, metrics: Sequence[str]) -> None:
        self.folder, self.metrics, self.stages = folder, load_metrics(metrics), StageCache()
        self._warm: str | None = None

    def run(self, entry: Entry, case: Case) -> Json:
        """Store the result. A failure is a result too, and keeps what an earlier run measured."""
        result = (self.folder.result(entry.id, case.id) or case.empty_result()) | {"error": None}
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
            settings = setting.settings
            frames = min(settings.num_frames, 2 * settings.geometry.chunk_pixel_frames)
            short = replace(settings, num_inference_steps=settings.model.step_unit, num_frames=frames)
            Pipeline(short, stages=self.stages, reuse=NoReuse())(**_arguments(case))
            self._warm = setting.id

    def _generate(self, entry: Entry, case: Case, result: Json) -> np.ndarray:
        self._warm_up(entry.setting, case)
        settings, arguments = entry.setting.settings, _arguments(case)
        output = Pipeline(settings, stages=self.stages)(**arguments)
        frames = output.frames
        assert frames is not None
        shown = np.concatenate([arguments["video"], frames]) if "video" in arguments else frames
        write_file(self.folder.file(entry.id, case.id, ".mp4"), encode_mp4(shown, settings.fps))
        if output.kept_tokens is not None and len(output.kept_tokens):
            write_file(self.folder.file(entry.id, case.id, ".png"), kept_picture(output.kept_tokens, shown))
        if entry.is_reference:
            np.savez_compressed(data := io.BytesIO(), frames=frames)
            write_file(self.folder.file(entry.id, case.id, ".npz"), data.getvalue())
        result["values"] |= {name: output.stats[name] for name in COSTS}
        result["starved_chunks"] = len(output.stats["starved_chunks"])
        return frames

    def _measure(self, entry: Entry, case: Case, result: Json) -> None:
        kept, values = self.folder.file(entry.reference_entry.id, case.id, ".npz"), result["values"]
        require(entry.is_reference or kept.exists(), "Its reference failed.")
        frames = None if entry.is_reference and kept.exists() and values else self._generate(entry, case, result)
        with np.load(kept) as stored:  # only now, so that it is not in the peak memory
            reference = stored["frames"]
        frames = reference if frames is None else frames

        model = entry.setting.settings.model
        values["psnr"] = psnr(frames, reference)
        values["ssim"] = 1.0 if entry.is_reference else ssim(frames, reference)
        result["psnr_by_chunk"] = psnr_by_chunk(frames, reference, entry.setting.settings.geometry.chunk_pixel_frames)
        if case.clip is not None:
            values["recall"] = float(RecallClip(case.clip).recalled(frames))
        elif model.name.startswith("nano"):
            values["following"] = following(frames, case.prompt)
        for column, metric in self.metrics.items():
            try:
                value = metric(frames.copy(), reference.copy(), case.prompt)
                values[column] = None if value is None else float(value)
            except Exception as error:
                result["error"] = f"The metric {column} failed. {describe(error)}"
