"""A folder in which a long run saves its state, and from which it carries on."""

import contextlib
import hashlib
import os
import shutil
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from inference.checkpoint.checksums import verify_records
from inference.engine.identity import differences
from inference.errors import InputError, refusing, require
from inference.job import Job
from inference.kv.window import Window
from inference.media.files import SCRATCH_PREFIX, replacing, writing
from inference.migrations.sampler_state import from_version_1
from inference.migrations.settings import released_repr, upgraded
from inference.parallel.single import OneProcess

RESUME_VERSION = 2


def _damaged(file: Path) -> str:
    return f"{file} is missing or damaged. Delete {file.parent} to start afresh."


def _verify_checksums(file: Path) -> None:
    with refusing(_damaged(file), InputError):
        verify_records(file)


def _load(file: Path, device: torch.device) -> Any:
    with refusing(_damaged(file), Exception):  # the unpickler raises all kinds
        return torch.load(file, map_location=device, weights_only=True)


def _load_without_tensors(file: Path) -> dict[str, Any]:
    """Return a saved state without its tensors' values."""
    saved = _load(file, torch.device("meta"))
    require(isinstance(saved, dict) and saved.get("format") == "magiflow.resume", _damaged(file))
    require(saved["version"] <= RESUME_VERSION, f"{file.parent} is from a newer magiflow. Upgrade to resume.")
    return saved


def saved_identity(path: str | os.PathLike[str], rank: int) -> dict[str, Any] | None:
    """Return the settings and the inputs of the run that is saved in this folder, or None if there is none."""
    file = Path(path, f"state-{rank}.pt")
    return _load_without_tensors(file)["identity"] if file.exists() else None


def _digest(job: Job) -> str:
    """Return a hash of a job's cues and material. Saved states hold it, so its parts and their order must stay."""
    given, cues = job.given, [direction.cue for direction in job.directions]
    texts = [f"Cue(seconds={cue.seconds!r}, text={cue.prompt!r})" for cue in cues if cue.prompt is not None]
    first, *later = (direction.rows for direction in job.directions)
    parts: list[Any] = [given.pixels, first, given.prefix_latents, given.latents]
    if later and not texts:
        parts += [*later, np.array([cue.seconds for cue in cues])]
    parts += [part for part in (given.renoise, given.negative_prompt_embeds, given.last_pixels) if part is not None]
    options = {cue.seconds: cue.options for cue in cues if cue.options}
    digest = hashlib.sha256(
        f"({', '.join(texts)}{',' * (len(texts) == 1)}){given.negative or ''}{options or ''}".encode()
    )
    for part in parts:
        if isinstance(part, Tensor):
            part = part.float().numpy(force=True)
        digest.update(b"-" if part is None else part.tobytes())
    if given.footage is not None and "input" in given.sources:
        digest.update(given.sources["input"]["fingerprint"].encode())
    elif given.footage is not None:
        for frame in given.footage.frames():
            digest.update(frame.tobytes())
    return digest.hexdigest()


class ResumeFolder:
    """Each rank has `state-R.pt`, and `chunks-R-N.pt` with the chunks finished between two saves.

    A new state is `state-R.next` until every rank has written its own, so all can always go back to one step.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        job: Job,
        objects: Mapping[str, object],
        weights: Mapping[str, str],
        parallel: OneProcess,
    ) -> None:
        self.path, self.parallel, self.interval = Path(path), parallel, job.settings.save_every_seconds
        self.job, self.rank = job, parallel.rank
        given = {name: released_repr(objects.get(name)) for name in ("reuse", "kv", "attention")}
        inputs = {"inputs": _digest(job), "objects": given, "weights": dict(weights)}
        self.identity = asdict(job.settings) | inputs | {"endless": job.endless, "steerable": job.steerable}
        self._state_file = self.path / f"state-{self.rank}.pt"
        self._next_file = self._state_file.with_suffix(".next")
        self._unsaved: list[tuple[int, Tensor]] = []
        self.saves = self._find_common_save()
        self._saved_at = time.monotonic()

    def _saves_in(self, file: Path) -> int:
        """Return the number of saves that a state file stands for. A state of another run is refused."""
        if not file.exists():
            return 0
        saved = _load_without_tensors(file)
        identity = {"endless": False, "steerable": False} | upgraded(saved["identity"])
        changed = list(differences(identity, self.identity))
        require(
            not changed,
            f"{self.path} is from another run: {'; '.join(changed[:3])}. "
            "Repeat that run's arguments, or delete the folder to start afresh.",
        )
        return int(saved["saves"])

    def _find_common_save(self) -> int:
        """Return the latest save that every rank has, after checking this rank's files and putting them in place."""
        states = list(filter(Path.exists, (self._state_file, self._next_file)))
        for file in states:
            _verify_checksums(file)
        current, pending = self._saves_in(self._state_file), self._saves_in(self._next_file)
        saves = self.parallel.least(max(current, pending))
        require(
            self.parallel.least(int(saves in (current, pending))),
            f"The ranks' states in {self.path} are from different steps. Delete it to start afresh.",
        )
        if saves != current:
            self._next_file.replace(self._state_file)
        self._next_file.unlink(missing_ok=True)
        for save in range(saves):
            _verify_checksums(self._chunks_file(save))
        return saves

    def _chunks_file(self, save: int) -> Path:
        return self.path / f"chunks-{self.rank}-{save}.pt"

    def _save(self, content: Any, file: Path) -> None:
        with writing(file, RuntimeError):
            self.path.mkdir(parents=True, exist_ok=True)
            with replacing(file) as [scratch]:
                torch.save(content, scratch)

    def saved_state(self) -> dict[str, Any] | None:
        """Return the state to carry on from, or None if nothing has been saved."""
        if not self.saves:
            return None
        state = _load(self._state_file, torch.device("cpu"))
        if state["version"] == 1:
            tokens, is_window = self.job.settings.geometry.chunk_tokens, isinstance(self.job.kv, Window)
            return from_version_1(state, tokens, is_window)
        return state

    def chunks_of(self, save: int, device: torch.device) -> list[tuple[int, Tensor]]:
        """Return the chunks that were finished between this save and the one before, each with its latent."""
        return _load(self._chunks_file(save), device)

    def note_finished(self, chunk: int, latent: Tensor, is_last: bool, state: Callable[[], dict[str, Any]]) -> None:
        """Take note of a finished chunk, and save the `state` if it is time to."""
        self._unsaved.append((chunk, latent.cpu()))
        if is_last or not self.parallel.agree(time.monotonic() - self._saved_at >= self.interval):
            return
        require(self._saves_in(self._state_file) == self.saves, f"Another run is saving in {self.path}. Stop one.")
        self._save(self._unsaved, self._chunks_file(self.saves))
        self._unsaved, self.saves = [], self.saves + 1
        header = {"format": "magiflow.resume", "version": RESUME_VERSION, "identity": self.identity}
        self._save(header | {"saves": self.saves} | state(), self._next_file)
        self.parallel.least(self.saves)  # returns once all have written
        self._next_file.replace(self._state_file)
        self._saved_at = time.monotonic()

    def discard(self) -> None:
        """Remove this rank's files, and the folder if nothing else is in it."""
        for file in [*self.path.glob(f"state-{self.rank}.*"), *self.path.glob(f"chunks-{self.rank}-*")]:
            file.unlink()
        for left_by_a_kill in self.path.glob(f"{SCRATCH_PREFIX}*"):
            shutil.rmtree(left_by_a_kill, ignore_errors=True)
        with contextlib.suppress(OSError):
            self.path.rmdir()
