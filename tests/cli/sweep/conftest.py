"""One finished sweep, which the tests read or add to."""

import functools
import logging
import shutil
import types
from pathlib import Path

import pytest

from inference.engine import weights
from inference.sweep import grid, load_results
from tests.cli.sweep.common import AWKWARD, GRID, PLAIN, sweep


@pytest.fixture(scope="module", autouse=True)
def _compose_once():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(grid, "compose", functools.cache(grid.compose))
        yield


@pytest.fixture(scope="session")
def first(tmp_path_factory):
    """The folder of one sweep, its results, and the number of times that it loaded the weights."""
    home, loads, load = tmp_path_factory.mktemp("sweep"), [], weights.load_dit
    handlers = list(logging.getLogger().handlers)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        patch.setattr(weights, "load_dit", lambda *args: loads.append(args) or load(*args))
        folder = home / "my runs: é, ${x}"
        assert sweep(folder, *GRID, "seed=0,5", prompts=[PLAIN, AWKWARD, PLAIN]) == 0
        assert Path.cwd() == home
    assert logging.getLogger().handlers == handlers
    return types.SimpleNamespace(folder=folder, loads=len(loads), results=load_results(folder))


@pytest.fixture
def later(first, tmp_path, monkeypatch, no_plots):
    """A copy of the first sweep's folder."""
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(first.folder, tmp_path / "runs")
