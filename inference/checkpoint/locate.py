"""Where weights are: a folder, the built-in model, or the hub, of which only the needed files are fetched."""

from collections.abc import Sequence
from pathlib import Path

from inference.core.resources import bundled
from inference.errors import InputError

HUB = "hf://"
BUILTIN = "builtin://"


def is_remote(location: str) -> bool:
    return location.startswith((HUB, "https://"))


def local(location: str, key: str) -> Path:
    builtin = location.startswith(BUILTIN)
    path = bundled("assets") / location.removeprefix(BUILTIN) if builtin else Path(location).expanduser()
    if not path.exists():
        raise InputError(f"{path} does not exist. Correct {key}.")
    return path


def download(location: str, names: Sequence[str], key: str) -> Path:
    import huggingface_hub

    owner, repo, *parts = location.removeprefix(HUB).split("/")
    patterns = ["/".join([*parts, name]) for name in names]
    try:
        snapshot = huggingface_hub.snapshot_download(f"{owner}/{repo}", allow_patterns=patterns)
    except OSError as error:
        reason = str(error).strip().split("\n")[0]
        raise InputError(f"Cannot download {location}: {reason} Set {key} to a local copy.") from error
    return local(str(Path(snapshot, *parts)), key)
