"""Downloads that meet a dropped connection, a busy hub, a refusal, a sign-in page, a bad proxy or a full disk."""

import hashlib
import os
import shutil
import socketserver
import threading
from types import SimpleNamespace

import pytest
from huggingface_hub import close_session

from inference.config.compose import compose
from inference.engine.files import Files
from scripts.checks.rehearsal.hub import Served
from tests.checkpoint.nano_hub import DIT, REMOTE, cached, download, only_error

pytestmark = pytest.mark.slow

PAGE = (200, {"Content-Type": "text/html"}, b"<!DOCTYPE html><html>Please sign in</html>")
STAGES = ["/revision/", "/tree/", f"/{DIT}", "/vae/config.json"]


def test_a_dropped_connection_carries_on(hub):
    hub.drops[DIT] = 500_000
    assert download() == 0
    assert [start for path, start in hub.fetched if path == DIT] == [0, 500_000]


def test_a_failed_download_is_one_line_and_the_next_command_resumes(hub, release, capsys):
    class Always(dict):
        def pop(self, path, size):
            return 500_000 if path == DIT else size

    hub.drops = Always()
    assert download() == 2
    assert "error: Cannot download hf://some/one/ckpt/inference_weight.distill" in capsys.readouterr().err
    hub.drops, hub.fetched = {}, []
    assert download() == 0
    assert hub.fetched == [(DIT, 500_000)]
    assert hashlib.sha256(cached(DIT).read_bytes()).hexdigest() == release[DIT].sha256


def test_bytes_that_arrive_wrong_are_not_kept(hub, release, capsys):
    wrong = Served([(b"x", 1000)])
    vars(wrong)["sha256"] = release[DIT].sha256
    hub.commit(release | {DIT: wrong})
    assert download() == 2
    assert "arrived damaged" in capsys.readouterr().err
    assert Files(compose(REMOTE), ["denoiser"]).missing()


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("status", [429, 502, 503])
def test_a_busy_hub_is_asked_again(hub, stage, status):
    answers = [(status, {"Retry-After": "3"}, b"<html>busy</html>")] * 2
    hub.interfere = lambda _, path: answers.pop() if answers and stage in path else None
    assert download() == 0
    assert not answers
    assert not Files(compose(REMOTE)).missing()


def test_a_hub_that_stays_busy_is_given_up(hub, capsys):
    hub.interfere = lambda *_: (503, {"Retry-After": "86400"}, b"")
    assert download() == 2
    assert "HTTP 503" in only_error(capsys)
    assert hub.waits == [60] * 5


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ((401, {"X-Error-Message": "Invalid credentials in Authorization header"}, b""), "hf auth login"),
        ((403, {}, b""), "hf auth login"),
        ((403, {"X-Error-Code": "GatedRepo"}, b""), "accept its terms at https://huggingface.co/some/one"),
        (PAGE, "Cannot download"),
    ],
)
def test_a_refusal_or_a_page_is_explained(hub, capsys, stage, answer, message):
    hub.interfere = lambda _, path: answer if stage in path else None
    assert download() == 2
    assert message in only_error(capsys)


def test_the_hubs_own_reason_is_passed_on(hub, capsys):
    hub.interfere = lambda *_: (403, {"X-Error-Message": "Not on the list"}, b"")
    assert download() == 2
    assert "HTTP 403: Not on the list" in only_error(capsys)


@pytest.mark.parametrize("body", [b"{}", b"[]", b"\xff\xfe\xfd"])
def test_an_answer_that_is_not_the_hubs_is_explained(hub, capsys, body):
    hub.interfere = lambda *_: (200, {}, body)
    assert download() == 2
    assert "something else answered" in only_error(capsys)


def test_a_sign_in_page_in_the_middle_of_a_file_loses_nothing(hub, capsys):
    hub.drops[DIT] = 500_000
    hub.interfere = lambda *_: PAGE if (DIT, 0) in hub.fetched else None
    assert download() == 2
    assert "sign-in page" in only_error(capsys)
    hub.interfere, hub.fetched = lambda *_: None, []
    assert download() == 0
    assert hub.fetched == [(DIT, 500_000)]


def test_a_page_that_an_earlier_release_stored_is_dropped(hub, release, tmp_path):
    blobs = tmp_path / "hub/models--some--one/blobs"
    blobs.mkdir(parents=True)
    (blobs / f"{release[DIT].sha256}.partial").write_bytes(PAGE[2])
    assert download() == 0
    assert (DIT, 0) in hub.fetched


@pytest.mark.parametrize("scheme", ["socks5", "socks4", "socks"])
def test_a_proxy_that_cannot_be_used_is_explained(hub, monkeypatch, capsys, scheme):
    class NoSocks(socketserver.BaseRequestHandler):
        def handle(self):
            self.request.recv(100)
            self.request.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")

    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with socketserver.TCPServer(("127.0.0.1", 0), NoSocks) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("ALL_PROXY", f"{scheme}://me:secret@127.0.0.1:{proxy.server_address[1]}")
        close_session()
        try:
            assert download() == 2
        finally:
            close_session()
            proxy.shutdown()
    message = only_error(capsys)
    assert "ALL_PROXY" in message
    assert "secret" not in message


def test_free_space_is_checked_first(hub, monkeypatch, capsys):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**6))
    assert download() == 2
    assert "where 1.0 MB are free" in capsys.readouterr().err
    assert not hub.fetched
