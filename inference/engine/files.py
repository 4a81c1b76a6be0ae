"""Find, fetch and check all the files that a call will read, before any of them is loaded."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from inference.checkpoint.downloaded import at_hand, known_commit
from inference.config.compose import target_of
from inference.core.settings import Settings
from inference.engine.loading import open_dit, reads_checkpoint
from inference.engine.stage_cache import StageCache
from inference.support.remote import HubFiles, Remote

STAGES = ("text_encoder", "denoiser", "vae")


@dataclass(frozen=True)
class Files:
    """Those of some stages, and the family's own."""

    settings: Settings
    stages: Collection[str] = STAGES

    @property
    def _reads_checkpoint(self) -> bool:
        """Another `denoiser=` finds its own files when it is built, which is also before the first step."""
        return "denoiser" in self.stages and reads_checkpoint(self.settings)

    @property
    def _coders(self) -> list[str]:
        return [stage for stage in self.stages if stage != "denoiser"]

    def remote(self) -> Iterator[Remote]:
        settings = self.settings
        yield from settings.family.remote_files()
        if self._reads_checkpoint:
            yield from settings.family.remote_weights()
        for stage in self._coders:
            coder = target_of(settings.coder(stage))
            yield from coder.remote_files(settings) if hasattr(coder, "remote_files") else ()

    def missing(self) -> list[Remote]:
        return [remote for remote in self.remote() if not at_hand(remote)]

    def local_stages(self) -> list[str]:
        own = list(Files(self.settings, ()).remote())
        return [stage for stage in self.stages if list(Files(self.settings, [stage]).remote()) == own]

    def check(self, built: StageCache) -> None:
        """The headers of all that is at hand. Nothing is downloaded."""
        settings = self.settings
        settings.family.check_files()
        if self._reads_checkpoint and all(map(at_hand, settings.family.remote_weights())):
            open_dit(settings)
        for stage in self._coders:
            coder = getattr(built, stage)(settings)
            if hasattr(coder, "remote_files") and all(map(at_hand, coder.remote_files(settings))):
                coder.check_files()

    def ensure(self, built: StageCache) -> None:
        """With all at hand, the network is not used. A wrong local file is refused before any download."""
        self.check(built)
        if missing := self.missing():
            from inference.checkpoint.fetch import fetch

            fetch(missing)
            self.check(built)

    def revisions(self) -> dict[str, str]:
        """The commit in use of each hub repository."""
        on_hub = (remote for remote in self.remote() if isinstance(remote, HubFiles))
        return {files.repository: commit for files in on_hub if (commit := known_commit(files))}
