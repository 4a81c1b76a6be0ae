"""Replacing a user's files whole, and keeping two runs from writing the same one."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from inference.errors import InputError


def followed(path: Path) -> Path:
    """Where writing to `path` ends up, through any symbolic links."""
    return Path(os.path.realpath(path))


def scratch_folder(beside: Path) -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix=".magiflow-", dir=followed(beside).parent)


@contextmanager
def replacing(*paths: Path) -> Iterator[list[Path]]:
    """A scratch path for each, on its disk. If the block succeeds they are renamed into place, which needs no space.

    A link stays a link, and a file keeps its mode.
    """
    targets = [followed(path) for path in paths]
    with ExitStack() as stack:
        scratches = [Path(stack.enter_context(scratch_folder(target)), target.name) for target in targets]
        yield scratches
        for scratch, target in zip(scratches, targets, strict=True):
            if target.exists():
                shutil.copymode(target, scratch)
        for scratch, target in zip(scratches, targets, strict=True):
            scratch.replace(target)


@contextmanager
def claimed(path: Path) -> Iterator[None]:
    """Refuse if another run is writing `path`. The claim ends with the process, however that ends."""
    target = followed(path)
    file = target.with_name(f".{target.name}.lock")
    lock = FileLock(file, timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(f"Another run is writing '{path}'. Wait for it, or choose another name.") from None
    except OSError as error:
        raise InputError(f"Cannot write '{path}': {error.strerror}. Choose another path.") from None
    try:
        yield
    finally:
        file.unlink(missing_ok=True)
        lock.release()
