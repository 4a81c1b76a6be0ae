import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
FOLDERS = {"inference": "inference", "configs": "inference/configs", "assets": "inference/assets"}


def test_the_wheel_holds_every_file_and_generates_outside_the_checkout(tmp_path):
    pytest.importorskip("build", reason="needs the dev extra")
    source, site, expected = tmp_path / "source", tmp_path / "site", set()
    for folder, packaged in FOLDERS.items():
        copy = shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__", ".*"))
        expected |= {f"{packaged}/{file.relative_to(copy).as_posix()}" for file in copy.rglob("*") if file.is_file()}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation", source], check=True)
    with zipfile.ZipFile(next(source.glob("dist/*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if name.startswith("inference/")} == expected
        wheel.extractall(site)

    command = [sys.executable, "-m", "inference", "generate", "a red circle moves right", "num_frames=8", "preset=fast"]
    subprocess.run(command, check=True, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)})
    assert json.loads((tmp_path / "out.mp4.json").read_text())["stats"]["chunk_runs"] == 9
