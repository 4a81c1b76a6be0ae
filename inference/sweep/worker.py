"""Generating and measuring, in whichever process a launcher chooses."""

import contextlib
import itertools
import random
import warnings
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from tqdm import tqdm

from inference.core.settings import Settings
from inference.engine.pipeline import Pipeline
from inference.engine.stage_cache import StageCache
from inference.errors import MagiflowWarning, require
from inference.reuse.policy import NoReuse
from inference.sweep.folder import Folder, Json, is_whole, write_file
from inference.sweep.held import HELD_SUFFIX, HeldSamples
from inference.sweep.metrics import COSTS, TIMES, load_metrics
from inference.sweep.scoring import Scorer, note_failure
from inference.sweep.setting import Case, Entry, Setting, digest
from inference.sweep.storage import Recording, StoredFrames, is_sound
from inference.sweep.tokens import Thumbnails, kept_picture
from inference.sweep.work import step_counts
from inference.sweep.worlds import recall_world

WARM_UP_CHUNKS = 2
CHUNKS_SHARE = 0.9
"""The part of a video that the progress bar counts as its chunks arrive. Scoring is the rest."""


def _call(settings: Settings, case: Case) -> tuple[Settings, dict[str, Any]]:
    """Return the settings and the arguments that make the case's video. A recall clip has lengths of its own."""
    if case.clip is None:
        length = {"num_frames": settings.num_frames} if case.video else {}  # which a restyled video would not keep
        return settings, {"prompt": case.cues(settings), "seed": case.seed, **case.files, **length}
    drawn = recall_world(settings.model.name).recall_clip(case.clip, case.hidden_seconds, case.cluttered).arguments
    settings = replace(settings, prefix_frames=len(drawn["video"]), num_frames=drawn["num_frames"], seconds=None)
    return settings, {"prompt": case.prompt, "video": drawn["video"], "seed": drawn["seed"] + case.seed}


def _without_warnings() -> contextlib.AbstractContextManager[None]:
    """Silence what the sweep's checks have warned of, or what a column of the results tells."""
    return warnings.catch_warnings(action="ignore", category=MagiflowWarning)


class Worker:
    """A worker makes and scores videos, and keeps the loaded weights from one job to the next."""

    def __init__(self, folder: Folder, metrics: Sequence[str]) -> None:
        self.folder, self.metrics, self.cache = folder, load_metrics(metrics), StageCache()
        self.keeps_frames = False
        self.bar = tqdm(disable=True)
        """The present job's progress bar, which counts videos."""
        self._warm: str | None = None
        self._encoders: set[str] = set()

    def encode(self, setting: Setting, prompts: Sequence[str]) -> None:
        """Put all the prompts in the text encoder's cache, with one load of it."""
        if (encoder := digest(setting.config["model"]["text_encoder"])) not in self._encoders:
            self._encoders.add(encoder)
            # A failure comes again in `run`, which stores it with the video that it costs.
            with contextlib.suppress(Exception), _without_warnings():
                Pipeline(setting.settings, cache=self.cache).encode_prompts(list(prompts))

    def run(self, entry: Entry, case: Case) -> Json:
        """Make, store and return a result. A failure is a result too, and keeps what an earlier run measured."""
        result = case.empty_result() | self.folder.result(entry.id, case.id)
        result |= {"error": None, "traceback": None}
        with self._counting_a_video():
            if self.folder.lacks(entry, case, self.metrics):  # a job that was requeued may have made it
                try:
                    with _without_warnings():
                        self._measure(entry, case, result)
                except Exception as error:
                    note_failure(result, error)
                self.folder.store(entry.id, case.id, result)
        return result

    def run_in_turn(self, entries: Sequence[Entry], case: Case) -> list[Json]:
        """Run entries that share a reference, and time the reference among them.

        The order is shuffled for each case, so that a machine that warms up or slows down favours no setting.
        """
        reference, results, times = entries[0].reference_entry, {}, None
        for entry in random.Random(case.id).sample([reference, *entries], len(entries) + 1):
            if entry is reference:
                times = self._time(reference, case)
            else:
                results[entry.id] = self.run(entry, case)
        for name, result in results.items():
            if times and "seconds" in result["values"]:
                self.folder.store(name, case.id, result | {"reference_times": times})
        return list(results.values())

    def _time(self, reference: Entry, case: Case) -> dict[str, float] | None:
        """Make the reference's video again for its times alone. If it fails, the entries' own results say why."""
        result = case.empty_result()
        with self._counting_a_video(), contextlib.suppress(Exception), _without_warnings():
            with TemporaryDirectory(".tmp", ".", self.folder.root) as scratch:
                for _ in self._generate(reference.setting, case, Path(scratch, "timed.mp4"), False, result):
                    pass
            return {name: result["values"][name] for name in TIMES}
        return None

    @contextlib.contextmanager
    def _counting_a_video(self) -> Iterator[None]:
        """Leave the bar one video further, however many of its chunks were counted."""
        before = self.bar.n
        yield
        self.bar.update(before + 1 - self.bar.n)

    def _warm_up(self, setting: Setting, settings: Settings, arguments: dict[str, Any]) -> None:
        """Make a short call, so that loading, compiling and first-call costs are in no result's seconds."""
        if self._warm != setting.id:
            short = replace(settings, num_inference_steps=step_counts(settings)[0])
            with Pipeline(short, cache=self.cache, reuse=NoReuse()).stream(**arguments) as chunks:
                list(itertools.islice(chunks, WARM_UP_CHUNKS))
            self._warm = setting.id

    def _generate(
        self, setting: Setting, case: Case, video: Path, keeps_frames: bool, result: Json
    ) -> Generator[np.ndarray, None, None]:
        """Yield each chunk as it is made, and at the end write the video's files and put its costs in `result`.

        It uses `stream`, as `magiflow generate` does, so that the report's command gives these frames.
        """
        settings, arguments = _call(setting.settings, case)
        if case.clip is not None:
            result["overrides"] = [f"prefix_frames={settings.prefix_frames}", f"num_frames={settings.num_frames}"]
        self._warm_up(setting, settings, arguments)
        session = Pipeline(settings, cache=self.cache).stream(**arguments)
        geometry = settings.geometry
        thumbnails = Thumbnails(geometry)
        held = HeldSamples(settings.num_frames, geometry.chunk_pixel_frames, geometry.chunk_tokens)
        with Recording(video, settings.fps, settings.num_frames, keeps_frames) as recording:
            given = session.job.given.pixels
            if "video" in arguments and given is not None:
                recording.show(given)
                thumbnails.add(given)
            for chunk in session:
                recording.add(chunk)
                held.add(session, len(chunk))
                if setting.evicts:
                    thumbnails.add(chunk)
                self.bar.update(CHUNKS_SHARE * len(chunk) / settings.num_frames)
                yield chunk
        if setting.evicts and (kept := session.kept_tokens) is not None and len(kept):
            write_file(video.with_suffix(".png"), kept_picture(kept, thumbnails))
        if samples := held.to_bytes():
            write_file(video.with_suffix(HELD_SUFFIX), samples)
        stats = session.stats
        # A video that is made a second time keeps its first times, which are those taken in turn with the reference.
        first_times = {name: result["values"][name] for name in TIMES if name in result["values"]}
        result["values"] |= {name: stats[name] for name in COSTS} | first_times
        result["starved_chunks"] = len(stats["starved_chunks"])
        result["fitted"] = " ".join(session.job.fitted)
        result["video_bytes"] = video.stat().st_size

    def _reference_frames(self, entry: Entry, case: Case) -> StoredFrames:
        """Open the frames of the entry's reference. If they are damaged, they are made again first."""
        exact = entry.reference_entry
        path = self.folder.file(exact.id, case.id, ".npz")
        if path.exists() and not is_sound(path):
            path.unlink(missing_ok=True)
            self.run(exact, case)
            self.bar.update(-1)  # it is none of the job's own videos
        require(path.exists(), "Its reference failed.")
        return StoredFrames(path)

    def _measure(self, entry: Entry, case: Case, result: Json) -> None:
        """Score the video. One whose frames are stored is read, and given only the metrics that it lacks."""
        video, lengths = self.folder.file(entry.id, case.id, ".mp4"), result.get("chunk_frames", [])
        is_stored = bool(lengths) and is_whole(video, result) and is_sound(video.with_suffix(".npz"))
        with contextlib.ExitStack() as stack:

            def opened(resource: Any) -> Any:
                return stack.enter_context(contextlib.closing(resource))

            exact = opened(self._reference_frames(entry, case)) if entry.compares and not entry.is_reference else None
            chunks: Iterable[np.ndarray]
            if is_stored:
                chunks = map(opened(StoredFrames(video.with_suffix(".npz"))).read, lengths)
            else:
                keeps_frames = entry.keeps_frames or self.keeps_frames
                chunks = opened(self._generate(entry.setting, case, video, keeps_frames, result))
            metrics = {column: metric for column, metric in self.metrics.items() if column not in result["values"]}
            scorer = opened(Scorer(entry, case, metrics, self.folder.root, only_metrics=is_stored))
            for chunk in chunks:
                scorer.add(chunk, chunk if exact is None else exact.read(len(chunk)))
            scorer.finish(result)
