"""How a family names the files that it downloads. Importing this does not load torch."""

from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, unquote

from inference.errors import require

HUB = "hf://"


@dataclass(frozen=True)
class HubFiles:
    """Some files in one folder of a hub repository."""

    location: str
    """hf://OWNER/REPOSITORY[@REVISION][/FOLDER]."""
    names: tuple[str, ...]
    """Globs, each of which must match a file of that folder. Subfolders are not searched."""
    key: str
    """The setting that can name a local copy instead."""
    size: int = 0
    """About how many bytes they are, for what is said before the hub is asked."""

    def __post_init__(self) -> None:
        parts = self.location.removeprefix(HUB).split("/")
        require(
            self.location.startswith(HUB) and len(parts) > 1 and all(parts[:2]),
            f"{self.key}={self.location} is no hub location. Write hf://OWNER/REPOSITORY/FOLDER, or a local path.",
        )

    @property
    def repository(self) -> str:
        return repository_of(self.location)

    @property
    def revision(self) -> str:
        return unquote(self.location.removeprefix(HUB).split("/")[1].partition("@")[2]) or "main"

    @property
    def folder(self) -> str:
        return "/".join(filter(None, self.location.removeprefix(HUB).split("/")[2:]))


@dataclass(frozen=True)
class WebFile:
    """A small file at a URL, which is kept at `path`."""

    url: str
    sha256: str
    path: Path
    key: str
    size: int = 0


Remote = HubFiles | WebFile


def repository_of(location: str) -> str:
    return "/".join(location.removeprefix(HUB).split("/")[:2]).partition("@")[0]


def at_revision(location: str, revision: str) -> str:
    folder = location.removeprefix(HUB).split("/")[2:]
    return "/".join([f"{HUB}{repository_of(location)}@{quote(revision, safe='')}", *folder])
