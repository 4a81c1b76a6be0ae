"""The `magiflow generate` command that makes a scored video again, quoted for a POSIX shell."""

import re
import shlex
from pathlib import Path

import numpy as np

from inference.media import ffmpeg
from inference.sweep.folder import Folder, Json, write_file
from inference.sweep.setting import digest, without
from inference.sweep.worlds import recall_world


def _recall_prefix(folder: Folder, case: str, frames: np.ndarray, fps: float) -> Path:
    """A recall clip's drawn frames as a file, without loss."""
    path = folder.root / "inputs" / f"{case}-{fps:g}fps.nut"
    if not path.exists():
        source = ["-f", "rawvideo", "-pix_fmt", "rgb24", "-s", f"{frames.shape[2]}x{frames.shape[1]}", "-r", str(fps)]
        arguments = [*source, "-i", "-", "-c:v", "ffv1", "-f", "nut", "-"]
        write_file(path, ffmpeg.run(arguments, f"Could not write {path}", frames.tobytes()))
    return path


def case_command(folder: Folder, result: Json, config: Json) -> str:
    """All of the command but the setting's overrides, which follow it."""
    prompt, seed, files = result["prompt"], result["seed"], result.get("files", {})
    if (clip := result["clip"]) is not None:
        drawn = recall_world(config["model"]["name"]).recall_clip(clip).arguments
        seed += drawn["seed"]
        files = {"video": _recall_prefix(folder, digest(prompt, clip), drawn["video"], config["fps"])}
    if re.match(r"-|\S*=\S*$", prompt):  # it would be read as an option or an override; a space changes no token
        prompt = f" {prompt}"
    options = [word for name, path in files.items() for word in (f"--{name}", str(path))]
    return shlex.join(["magiflow", "generate", prompt, *options, f"seed={seed}"])


def setting_arguments(entry: Json) -> str:
    return shlex.join(without(entry["overrides"], "progress"))
