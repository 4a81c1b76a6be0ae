"""Generating and measuring, in whichever process a launcher chooses."""

import contextlib
import itertools
import warnings
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from inference.engine.pipeline import Pipeline
from inference.engine.stage_cache import StageCache
from inference.errors import MagiflowWarning, require
from inference.reuse.policy import NoReuse
from inference.sweep.earlier import chunk_frames
from inference.sweep.folder import Folder, Json, is_whole, write_file
from inference.sweep.metrics import COSTS, load_metrics
from inference.sweep.scoring import Scorer, describe
from inference.sweep.setting import Case, Entry, Setting, digest
from inference.sweep.storage import Recording, StoredFrames, is_sound
from inference.sweep.tokens import Thumbnails, kept_picture
from inference.sweep.work import step_counts
from inference.sweep.worlds import recall_world

WARM_UP_CHUNKS = 2


def _arguments(setting: Setting, case: Case) -> dict[str, Any]:
    if case.clip is None:
        cues = case.cues(setting.settings)
        return {"prompt": cues if len(cues) > 1 else case.prompt, "seed": case.seed, **case.files}
    arguments = recall_world(setting.settings.model.name).recall_clip(case.clip).arguments
    return {"prompt": case.prompt, "video": arguments["video"], "seed": arguments["seed"] + case.seed}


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
        # A job that is requeued carries on where it stopped.
        if not self.folder.lacks(entry, case, self.metrics.columns):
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

    def _generate(self, entry: Entry, case: Case, result: Json) -> Iterator[np.ndarray]:
        """Yield each chunk as it is made, and at the end put the video in the folder and its costs in `result`.

        It uses `stream`, as `magiflow generate` does, so that the report's command gives these frames.
        """
        self._warm_up(entry.setting, case)
        settings, arguments = entry.setting.settings, _arguments(entry.setting, case)
        session = Pipeline(settings, stages=self.stages).stream(**arguments)
        video = self.folder.file(entry.id, case.id, ".mp4")
        thumbnails = Thumbnails(settings.geometry)
        with Recording(video, settings.fps, settings.num_frames, entry.keeps_frames) as recording:
            given = session.job.given.pixels
            if "video" in arguments and given is not None:
                recording.show(given)
                thumbnails.add(given)
            for chunk in session:
                recording.add(chunk)
                if entry.setting.evicts:
                    thumbnails.add(chunk)
                yield chunk
        if entry.setting.evicts and (kept := session.kept_tokens) is not None and len(kept):
            write_file(video.with_suffix(".png"), kept_picture(kept, thumbnails))
        stats = session.stats
        result["values"] |= {name: stats[name] for name in COSTS}
        result["starved_chunks"] = len(stats["starved_chunks"])
        result["video_bytes"] = video.stat().st_size

    def _chunks(self, entry: Entry, case: Case, result: Json) -> Generator[np.ndarray, None, None]:
        """Yield the entry's video. A reference that is stored whole is read, so that a new metric costs no run."""
        path = self.folder.file(entry.id, case.id, ".npz")
        if "psnr" in result["values"] and is_whole(path.with_suffix(".mp4"), result) and is_sound(path):
            with contextlib.closing(StoredFrames(path)) as stored:
                yield from map(stored.read, chunk_frames({"config": entry.setting.config}, result))
        else:
            yield from self._generate(entry, case, result)

    def _reference_frames(self, entry: Entry, case: Case) -> StoredFrames:
        """Open the frames of the entry's reference. If they are damaged, they are made again first."""
        exact = entry.reference_entry
        path = self.folder.file(exact.id, case.id, ".npz")
        if path.exists() and not is_sound(path):
            path.unlink(missing_ok=True)
            self.run(exact, case)
        require(path.exists(), "Its reference failed.")
        return StoredFrames(path)

    def _measure(self, entry: Entry, case: Case, result: Json) -> None:
        with contextlib.ExitStack() as stack:
            stored = None
            if entry.compares and not entry.is_reference:
                stored = stack.enter_context(contextlib.closing(self._reference_frames(entry, case)))
            scorer = stack.enter_context(contextlib.closing(Scorer(entry, case, self.metrics, self.folder.root)))
            for chunk in stack.enter_context(contextlib.closing(self._chunks(entry, case, result))):
                scorer.add(chunk, chunk if stored is None else stored.read(len(chunk)))
            scorer.finish(result)
