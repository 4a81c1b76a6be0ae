"""What a pipeline shares with its variants."""

import threading
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from inference.config.compose import instantiate
from inference.config.placement import placed
from inference.core.components import TextEncoder, VideoCodec, adapt
from inference.core.settings import Settings
from inference.engine.unshown import UnshownFrames
from inference.job import Job


class StageCache:
    """Holds the latest of each stage. Pipelines and threads that share a cache never load an unchanged stage again."""

    def __init__(self) -> None:
        self._latest: dict[str, tuple[object, Any]] = {}
        self._building = threading.RLock()
        self.users: WeakSet[Any] = WeakSet()
        """The `Weights` of the pipelines that share this cache, each of which also holds the stages that it uses."""
        self.holders: WeakKeyDictionary[object, Job] = WeakKeyDictionary()
        """The job of each running session, by its meter, and of a server. Meanwhile their weights stay in place."""
        self.fitted: tuple[str, ...] = ()
        """The overrides for keys at `auto` with which the latest job started."""
        self.unshown = UnshownFrames()

    def get(self, name: str, key: object, build: Callable[[], Any]) -> Any:
        """Return what was last built under this name, or build it anew if its key has changed."""
        with self._building:
            if name not in self._latest or self._latest[name][0] != key:
                self._latest.pop(name, None)  # first, so that two are never held
                self._latest[name] = key, build()
            return self._latest[name][1]

    def coder(self, stage: str, settings: Settings) -> Any:
        """Return the "text_encoder" or the "vae", with every member of its interface."""
        config, interface = placed(settings).coder(stage), VideoCodec if stage == "vae" else TextEncoder
        return self.get(stage, config, lambda: adapt(instantiate(config), interface))

    def drop(self, name: str) -> None:
        self._latest.pop(name, None)

    def clear(self) -> None:
        with self._building:
            self._latest.clear()
