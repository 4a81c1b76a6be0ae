"""Find, fetch and check all the files that a call will read, before any of them is loaded."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from inference.checkpoint.downloaded import downloaded_path, known_commit
from inference.checkpoint.reader import DitReader
from inference.config.compose import target_of
from inference.core.components import Coder, adapt
from inference.core.settings import Settings
from inference.engine.identity import fingerprint
from inference.engine.loading import open_dit, reads_checkpoint
from inference.engine.stage_cache import StageCache
from inference.support.remote import HubFiles, Remote

STAGES = ("text_encoder", "denoiser", "vae")


@dataclass
class Files:
    """The files of some stages, and the family's own."""

    settings: Settings
    stages: Collection[str] = STAGES
    _checkpoint: DitReader | None = field(default=None, init=False)

    def _opened_checkpoint(self) -> DitReader:
        """Return the DiT's checkpoint. Its headers are read once, for checking, fingerprinting and loading."""
        if self._checkpoint is None:
            self._checkpoint = open_dit(self.settings)
        return self._checkpoint

    def take_checkpoint(self) -> DitReader:
        """Hand the open checkpoint over to the loader, so that its files do not stay mapped afterwards."""
        checkpoint, self._checkpoint = self._opened_checkpoint(), None
        return checkpoint

    @property
    def _reads_checkpoint(self) -> bool:
        """Whether the DiT's checkpoint is among the files. Another `denoiser=` finds its own when it is built."""
        return "denoiser" in self.stages and reads_checkpoint(self.settings)

    @property
    def _coders(self) -> list[str]:
        return [stage for stage in self.stages if stage != "denoiser"]

    def remote(self) -> Iterator[Remote]:
        """Yield the files that come from the network, whether or not they have been downloaded."""
        settings = self.settings
        yield from settings.family.remote_files()
        if self._reads_checkpoint:
            yield from settings.family.remote_weights()
        for stage in self._coders:
            yield from adapt(target_of(settings.coder(stage)), Coder).remote_files(settings)

    def missing(self) -> list[Remote]:
        return [remote for remote in self.remote() if not downloaded_path(remote)]

    def local_stages(self) -> list[str]:
        """Return the stages that need no download."""
        own = list(Files(self.settings, ()).remote())
        return [stage for stage in self.stages if list(Files(self.settings, [stage]).remote()) == own]

    def check(self, built: StageCache) -> None:
        """Check the headers of the files that are on this machine. Nothing is downloaded."""
        settings = self.settings
        settings.family.check_files()
        if self._reads_checkpoint and all(map(downloaded_path, settings.family.remote_weights())):
            self._opened_checkpoint()
        for stage in self._coders:
            coder = adapt(built.coder(stage, settings), Coder)
            if all(map(downloaded_path, coder.remote_files(settings))):
                coder.check_files()

    def ensure(self, built: StageCache) -> None:
        """Download what is missing. A wrong local file is refused first, and complete files need no network."""
        self.check(built)
        if missing := self.missing():
            from inference.checkpoint.fetch import fetch

            fetch(missing)
            self.check(built)

    def _paths(self, stage: str, built: StageCache) -> list[Path]:
        settings = self.settings
        if stage != "denoiser":
            folder = adapt(built.coder(stage, settings), Coder).folder
            return [] if folder is None else [folder]
        if reads_checkpoint(settings):
            return self._opened_checkpoint().files.paths
        path = Path(str(settings.denoiser.get("path"))).expanduser()
        return [path] if path.exists() else []

    def fingerprint(self, stage: str, built: StageCache) -> str | None:
        """Return the fingerprint of a stage's files, or None if the stage does not say which they are."""
        settings = self.settings
        key: object
        if stage == "denoiser":
            key = settings.weights_identity, settings.denoiser
        else:
            key = settings.coder(stage)

        def read() -> str | None:
            paths = self._paths(stage, built)
            return fingerprint(paths) if paths else None

        return built.get(f"{stage}'s files", key, read)

    def revisions(self) -> dict[str, str]:
        """Return the commit in use of each hub repository."""
        on_hub = (remote for remote in self.remote() if isinstance(remote, HubFiles))
        return {files.repository: commit for files in on_hub if (commit := known_commit(files))}
