"""Where the bundled configs and assets are."""

from pathlib import Path
from typing import Literal


def bundled(name: Literal["assets", "configs"]) -> Path:
    """Inside the package when it is installed from a wheel, and beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / name if (package / name).is_dir() else package.parent / name
