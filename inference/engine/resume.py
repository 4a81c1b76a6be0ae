"""A folder in which a long run saves its state, and from which it carries on."""

import contextlib
import os
import pickle
import time
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from inference.config.released import upgraded
from inference.engine.loop import Sampler
from inference.engine.request import Request
from inference.errors import InputError, require

RESUME_VERSION = 1
INCIDENTAL = ("progress", "save_every_seconds", "cache_dir", "device", "compile", "offload")
"""Settings that may change between a run and its resumption."""


def _differences(saved: Any, now: Any, name: str = "") -> Iterator[str]:
    """Keys that only `now` has are settings added by a later release, and are no difference."""
    if isinstance(saved, dict) and isinstance(now, dict):
        for key, value in saved.items():
            yield from _differences(value, now.get(key), f"{name}.{key}".lstrip("."))
    elif saved != now:
        yield "the prompt or the prefix differs" if name == "inputs" else f"{name} was {saved}, not {now}"


class ResumeFolder:
    """Each rank has `state-R.pt`, and `chunks-R-N.pt` with the chunks finished between two saves."""

    def __init__(self, path: str | os.PathLike[str], request: Request, objects: Mapping[str, object], rank: int):
        self.path, self.rank, self.interval = Path(path), rank, request.settings.save_every_seconds
        settings = {key: value for key, value in asdict(request.settings).items() if key not in INCIDENTAL}
        given = {name: repr(objects.get(name)) for name in ("reuse", "kv")}
        self.identity = settings | {"inputs": request.digest(), "objects": given}
        self._state_file = self.path / f"state-{rank}.pt"
        self._unsaved: list[tuple[int, Tensor]] = []
        self._saves = 0
        self._saved_at = time.monotonic()
        if self._state_file.exists():
            saved = self._load(self._state_file, torch.device("meta"))
            require(
                saved["version"] <= RESUME_VERSION,
                f"{self.path} is from a newer magiflow. Upgrade to resume.",
            )
            changed = list(_differences(upgraded(saved["identity"]), self.identity))
            require(
                not changed,
                f"{self.path} is from another run: {'; '.join(changed[:3])}. "
                "Repeat that run's arguments, or delete the folder to start afresh.",
            )

    def _chunks_file(self, save: int) -> Path:
        return self.path / f"chunks-{self.rank}-{save}.pt"

    def _load(self, file: Path, device: torch.device) -> Any:
        try:
            return torch.load(file, map_location=device, weights_only=True)
        except (OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
            raise InputError(f"{file} is missing or damaged. Delete {self.path} to start afresh.") from error

    def _save(self, content: Any, file: Path) -> None:
        scratch = file.with_suffix(".writing")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            torch.save(content, scratch)
            scratch.replace(file)
        except (OSError, RuntimeError) as error:
            raise InputError(f"Cannot save {file}: {error}. Free some space, or raise save_every_seconds.") from error

    def restore(self, sampler: Sampler) -> Iterator[tuple[int, Tensor]]:
        """Put the sampler back where it was, if there is a state, and give the chunks finished until then."""
        if not self._state_file.exists():
            return
        saved = self._load(self._state_file, torch.device("cpu"))
        sampler.restore(saved["sampler"])
        self._saves = saved["saves"]
        for save in range(self._saves):
            yield from self._load(self._chunks_file(save), sampler.noise.device)

    def note_finished(self, sampler: Sampler, chunk: int, latent: Tensor) -> None:
        self._unsaved.append((chunk, latent.cpu()))
        if sampler.done or time.monotonic() - self._saved_at < self.interval:
            return
        self._save(self._unsaved, self._chunks_file(self._saves))
        self._unsaved, self._saves = [], self._saves + 1
        state = {"format": "magiflow.resume", "version": RESUME_VERSION, "identity": self.identity}
        self._save(state | {"saves": self._saves, "sampler": sampler.state()}, self._state_file)
        self._saved_at = time.monotonic()

    def discard(self) -> None:
        """Remove this rank's files, and the folder if nothing else is in it."""
        for file in [*self.path.glob(f"state-{self.rank}.*"), *self.path.glob(f"chunks-{self.rank}-*")]:
            file.unlink()
        with contextlib.suppress(OSError):
            self.path.rmdir()
