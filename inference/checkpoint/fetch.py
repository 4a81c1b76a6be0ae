"""Download into the hub's cache: list, check the free space, then fetch each file and compare it with its hash."""

import hashlib
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from http.client import HTTPException
from pathlib import Path
from typing import Any

from filelock import FileLock
from huggingface_hub import HfApi, RepoFile, errors, hf_hub_download, hf_hub_url
from huggingface_hub.file_download import http_get
from huggingface_hub.utils import build_hf_headers
from torch.hub import download_url_to_file

from inference.checkpoint.downloaded import at_hand, hub_cache, known_commit, storage
from inference.errors import InputError, require
from inference.support.remote import HubFiles, Remote, WebFile
from inference.support.units import gigabytes

LISTING_SECONDS = 30


class UnreachableError(InputError):
    """The server did not answer, or stopped answering."""


@contextmanager
def _naming(remote: Remote) -> Iterator[None]:
    name = remote.url if isinstance(remote, WebFile) else remote.location
    local = f"set {remote.key} to a local copy"
    try:
        yield
    except errors.RevisionNotFoundError as error:
        raise InputError(f"The hub has no such revision of {name}. Correct model.revision.") from error
    except (errors.RepositoryNotFoundError, errors.EntryNotFoundError, errors.HFValidationError) as error:
        if isinstance(error, errors.LocalEntryNotFoundError):
            raise UnreachableError(f"The hub stopped answering for {name}. Repeat the command to carry on.") from error
        remedy = f"Correct {remote.key}, run `hf auth login` if it is private, or try `magiflow download --update`"
        raise InputError(f"The hub does not offer {name}. {remedy}.") from error
    except (OSError, errors.HTTPError, HTTPException) as error:  # the client's HTTPError is no OSError
        reason = str(error).strip().split("\n")[0].rstrip(".") or type(error).__name__
        if isinstance(error, OSError) and error.filename:
            raise InputError(f"Cannot store {name}: {reason}. Set HF_HOME or cache_dir to another folder.") from error
        raise UnreachableError(
            f"Cannot download {name}: {reason}. Repeat the command to carry on, run `magiflow download` where there "
            f"is a network, or {local}."
        ) from error


@dataclass(frozen=True)
class _Listed:
    """A file as the hub lists it, and its places in the cache."""

    of: HubFiles
    commit: str
    file: RepoFile

    @property
    def path(self) -> Path:
        return storage(self.of) / "snapshots" / self.commit / self.file.path

    @property
    def blob(self) -> Path:
        return storage(self.of) / "blobs" / (self.file.lfs.sha256 if self.file.lfs else self.file.blob_id)

    @property
    def partial(self) -> Path:
        return self.blob.with_suffix(".partial")

    @property
    def bytes_missing(self) -> int:
        if self.path.exists() or self.blob.exists():
            return 0
        return self.file.size - (self.partial.stat().st_size if self.partial.exists() else 0)

    def is_sound(self, path: Path) -> bool:
        """Large files are named by their SHA-256, and the others as git names them."""
        digest = hashlib.sha256() if self.file.lfs else hashlib.sha1(b"blob %d\0" % self.file.size)
        with path.open("rb") as file:
            return hashlib.file_digest(file, lambda: digest).hexdigest() == self.blob.name

    def drop(self) -> None:
        for path in (self.path.resolve(), self.path, self.blob, self.partial):
            path.unlink(missing_ok=True)

    def _require_sound(self, path: Path) -> None:
        if not self.is_sound(path):
            self.drop()
            raise InputError(f"{self.file.path} arrived damaged, and was deleted. Repeat the command.")

    def _carry_on(self) -> None:
        """The hub's client would start a stopped file again, and these are up to 10 GB each."""
        url = hf_hub_url(self.of.repository, self.file.path, revision=self.commit)
        with self.partial.open("ab") as file:
            if file.tell() < self.file.size:
                known: dict[str, Any] = {"resume_size": file.tell(), "expected_size": self.file.size}
                http_get(url, file, headers=build_hf_headers(), displayed_filename=self.path.name, **known)
        self._require_sound(self.partial)
        self.partial.replace(self.blob)

    def fetch(self) -> None:
        self.blob.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(self.blob.parent.with_name("fetch.lock")):
            if self.path.exists():
                return
            if self.file.lfs and not self.blob.exists():
                self._carry_on()
            hf_hub_download(self.of.repository, self.file.path, revision=self.commit, cache_dir=hub_cache())
            if not self.file.lfs:
                self._require_sound(self.path)
            if not self.path.is_symlink():  # without links, as on Windows, the client has made a copy
                self.blob.unlink(missing_ok=True)


def _commit(files: HubFiles, update: bool) -> str:
    """A branch stays at the commit that was first fetched, so that the files always belong together."""
    with _naming(files):
        revision = files.revision if update else known_commit(files) or files.revision
        return str(HfApi().model_info(files.repository, revision=revision, timeout=LISTING_SECONDS).sha)


def _list(files: HubFiles, commit: str) -> list[_Listed]:
    with _naming(files):
        tree = list(HfApi().list_repo_tree(files.repository, files.folder or None, revision=commit))
    named = {Path(entry.path).name: entry for entry in tree if isinstance(entry, RepoFile)}
    wanted: dict[str, RepoFile] = {}
    for pattern in files.names:
        matches = {name: entry for name, entry in named.items() if fnmatchcase(name, pattern)}
        require(matches, f"{files.location} has no {pattern} at {commit[:7]}. Correct {files.key} or model.revision.")
        wanted |= matches
    return [_Listed(files, commit, entry) for entry in wanted.values()]


def free_bytes(path: Path) -> int:
    """On the disk where `path` is, or would be made."""
    return shutil.disk_usage(next(folder for folder in (path, *path.absolute().parents) if folder.exists())).free


def _fetch_web(file: WebFile) -> None:
    with _naming(file):
        file.path.parent.mkdir(parents=True, exist_ok=True)
        try:
            download_url_to_file(file.url, str(file.path), hash_prefix=file.sha256, progress=False)
        except RuntimeError as error:
            raise InputError(f"{file.url} is cut short, or another file. Set {file.key} to a local copy.") from error


def _remember(files: HubFiles, commit: str) -> None:
    if known_commit(files) != commit:
        ref = storage(files) / "refs" / files.revision
        with _naming(files):
            ref.parent.mkdir(parents=True, exist_ok=True)
            ref.write_text(commit)


def fetch(remotes: Sequence[Remote], verify: bool = False, update: bool = False) -> list[Path]:
    """Each one's folder or file. `verify` hashes what is there already, and replaces what is damaged.

    `update` follows a branch to its newest commit. The old one stays in use until all has arrived.
    """
    on_hub = [remote for remote in remotes if isinstance(remote, HubFiles)]
    sources = {(files.repository, files.revision): files for files in reversed(on_hub)}
    commits = {source: _commit(files, update) for source, files in sources.items()}
    listed = [one for files in on_hub for one in _list(files, commits[files.repository, files.revision])]
    for one in listed if verify else ():
        with _naming(one.of):
            if any(path.exists() and not one.is_sound(path) for path in {one.path.resolve(), one.blob.resolve()}):
                one.drop()
    needed, free = sum({one.blob: one.bytes_missing for one in listed}.values()), free_bytes(hub_cache())
    require(
        needed <= free,
        f"The download needs {gigabytes(needed)} more in {hub_cache()}, where {gigabytes(free)} are free. "
        "Free some space, or set HF_HOME to a folder on another disk.",
    )
    for remote in remotes:
        if isinstance(remote, WebFile) and not at_hand(remote):
            _fetch_web(remote)
    # Smallest first: an index must be there before its shards, or a part of them would pass for the whole.
    for one in sorted(listed, key=lambda one: (bool(one.file.lfs), one.file.size)):
        if not one.path.exists():
            with _naming(one.of):
                one.fetch()
    for source, files in sources.items():
        _remember(files, commits[source])
    paths = [at_hand(remote) for remote in remotes]
    for remote, path in zip(remotes, paths, strict=True):
        require(path, f"An index in {remote.key} lists shards that the hub lacks. Choose another model.revision.")
    return [path for path in paths if path]
