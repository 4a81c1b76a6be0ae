import ast
import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
FOLDERS = {"inference": "inference", "configs": "inference/configs", "assets": "inference/assets"}


@pytest.mark.slow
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
    assert json.loads((tmp_path / "out.mp4.json").read_text())["stats"]["chunk_runs"] == 8


def test_everything_that_is_imported_is_declared():
    def canonical(requirement):
        return re.match(r"[\w-]+", requirement)[0].lower().replace("_", "-")

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    groups = [project["dependencies"], *project["optional-dependencies"].values()]
    declared = {canonical(requirement) for group in groups for requirement in group}
    imported = set()
    for file in (ROOT / "inference").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                imported.add((getattr(node, "module", None) or node.names[0].name).split(".")[0])
    providers = packages_distributions()
    for module in imported - sys.stdlib_module_names - {"inference"}:
        assert declared & set(map(canonical, providers.get(module, [module]))), module
