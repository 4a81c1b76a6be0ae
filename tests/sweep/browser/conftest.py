"""A headless Chromium, a server on loopback, and the reports that the tests open."""

import contextlib
import functools
import http.server
import shutil
import sys
import threading
import types

import pytest

from inference.cli.main import main
from inference.sweep import grid
from inference.sweep.report import outputs
from tests.sweep.browser.pages import AWKWARD, SMALL, numbered_video, reported, settled
from tests.sweep.written import write_long_sweep, write_sweep


@contextlib.contextmanager
def _quickly():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(grid, "compose", functools.cache(grid.compose))
        patch.setattr(outputs, "plot_files", lambda *args: {})
        yield


@pytest.fixture(scope="session")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("pages")


@pytest.fixture(scope="module")
def server(home):
    """As `python -m http.server`, which has no Range requests."""

    class Quiet(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *args):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Quiet, directory=home)) as served:
        threading.Thread(target=served.serve_forever).start()
        yield f"http://127.0.0.1:{served.server_port}"
        served.shutdown()


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api", reason="needs the extra browser, and Chromium")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    playwright.expect.set_options(timeout=30_000)
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium)


@pytest.fixture
def visit(browser, server, home):
    """Opens a folder's page. It may raise no error, and ask for nothing outside the folder."""
    problems, contexts = [], []

    def visit(folder, served=True, width=1280, theme="light", at=""):
        base = f"{server}/{folder.name}/" if served else f"{folder.as_uri()}/"
        contexts.append(browser.new_context(viewport={"width": width, "height": 800}, color_scheme=theme))
        contexts[-1].grant_permissions(["clipboard-read", "clipboard-write"])
        page = contexts[-1].new_page()
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda sent: sent.url.startswith((base, "blob:", "data:")) or problems.append(sent.url))
        page.goto(f"{base}report.html{at}")
        return settled(page)

    yield visit
    for context in contexts:
        context.close()
    assert problems == []


@pytest.fixture(scope="session")
def numbered(home):
    return reported(write_sweep(home / "numbered", video=numbered_video(48)))


@pytest.fixture(scope="session")
def long(home):
    return reported(write_long_sweep(home / "long", video=numbered_video(48)))


@pytest.fixture(scope="session")
def reuse(home):
    """Its user's metric fails on one video."""

    def fussy(frames, reference, prompt):
        if prompt == AWKWARD and (frames != reference).any() and not failed:
            failed.append(prompt)
            raise RuntimeError("<b>no light</b>")
        return 1

    failed = []
    (home / "prompts.txt").write_text(f"a blue square moves up\n{AWKWARD}")
    arguments = ["--prompts", str(home / "prompts.txt"), "-o", str(home / "reuse"), "--metric", "mine.fussy"]
    with _quickly(), pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "mine", types.SimpleNamespace(fussy=fussy))
        assert main(["sweep", *arguments, *SMALL, "num_frames=16", "reuse=forecast", "reuse.plan=[1,1,1,1]"]) == 2
    return home / "reuse"


@pytest.fixture(scope="session")
def kv(home):
    with _quickly():
        assert main(["sweep", "--recall", "1", "-o", str(home / "kv"), *SMALL, "kv=novelty"]) == 0
    return home / "kv"
