"""Try again after a server's passing faults, and explain the others in one line."""

import json
import re
import time
import urllib.error
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.client import HTTPException
from typing import TypeVar

from huggingface_hub import errors, get_session
from socksio import SOCKSError

from inference.errors import InputError
from inference.support.remote import HubFiles, Remote, WebFile

PASSING_STATUSES = (408, 429, 500, 502, 503, 504)
WAITS_SECONDS = (1, 2, 4, 8, 16)
LONGEST_WAIT_SECONDS = 60
PROXY_VARIABLES = "ALL_PROXY, HTTPS_PROXY and HTTP_PROXY"

Result = TypeVar("Result")


class UnreachableError(InputError):
    """The server did not answer, or stopped answering."""


class WrongAnswerError(Exception):
    """Something other than the server seems to have answered."""


class DroppedError(OSError):
    """The connection ended in the middle of a file."""


def _answer(error: BaseException | None) -> tuple[int | None, str]:
    """Return the HTTP status behind an error, if there is one, and its Retry-After header."""
    while error is not None:
        if isinstance(error, urllib.error.HTTPError):
            return error.code, error.headers.get("Retry-After", "")
        if (response := getattr(error, "response", None)) is not None:
            return response.status_code, response.headers.get("Retry-After", "")
        error = error.__cause__
    return None, ""


def patiently(attempt: Callable[[], Result]) -> Result:
    """Return the result of `attempt`, which is repeated a few times if the server is busy or the connection drops."""
    for wait in WAITS_SECONDS:
        try:
            return attempt()
        except (OSError, errors.HTTPError) as error:  # the client's HTTPError is no OSError
            status, asked_wait = _answer(error)
            if status not in PASSING_STATUSES and not isinstance(error, DroppedError):
                raise
        if re.fullmatch("[0-9]{1,9}", asked_wait):
            wait = min(int(asked_wait), LONGEST_WAIT_SECONDS)
        time.sleep(wait)
    return attempt()


def require_client() -> None:
    """Refuse a proxy setting from which the hub's client cannot be made. Its value may hold a password."""
    try:
        get_session()
    except Exception as error:  # the client raises ValueError, ImportError, OSError or its own InvalidURL
        raise UnreachableError(
            f"The network settings cannot be used ({type(error).__name__}). Check SSL_CERT_FILE, {PROXY_VARIABLES}: "
            "a proxy is written as http://HOST:PORT or socks5://HOST:PORT."
        ) from error


def _refusal(files: HubFiles, error: Exception) -> InputError | None:
    """Return the error for a hub that has answered, and does not give the files."""
    name, status = files.location, _answer(error)[0]
    terms = f"accept its terms at https://huggingface.co/{files.repository}"
    if isinstance(error, errors.GatedRepoError):
        return InputError(f"{name} is gated. First {terms}, and then run `hf auth login`.")
    if isinstance(error, errors.RevisionNotFoundError):
        return InputError(f"The hub has no such revision of {name}. Correct model.revision.")
    is_absent = isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError) or status == 404
    if is_absent:
        remedy = f"Correct {files.key}, run `hf auth login` if it is private, or try `magiflow download --update`"
        return InputError(f"The hub does not offer {name}. {remedy}.")
    if status in (401, 403):
        answer = f"HTTP {status}"
        if said := getattr(error, "server_message", None):
            answer += f": {' '.join(said.split())[:200]}"
        return InputError(
            f"The hub refuses access to {name} ({answer}). Run `hf auth login`, or correct or unset HF_TOKEN. "
            f"If the repository is gated, {terms}."
        )
    return None


def _reason(error: Exception) -> str:
    if isinstance(error, WrongAnswerError | json.JSONDecodeError | UnicodeDecodeError):
        return "something else answered, such as a web page. If this network has a sign-in page, open it in a browser"
    if isinstance(error, SOCKSError) or type(error).__name__ == "ProxyError":  # the hub does not export that class
        return f"the proxy fails ({error}). Check {PROXY_VARIABLES}"
    if status := _answer(error)[0]:
        return f"the server answers with HTTP {status}"
    if isinstance(error, errors.LocalEntryNotFoundError):
        return "the hub stopped answering"
    return str(error).strip().split("\n")[0].rstrip(".") or type(error).__name__


@contextmanager
def explaining_failures(remote: Remote) -> Iterator[None]:
    """Turn a failure to fetch or store `remote` into an `InputError` that names it and a remedy."""
    name = remote.url if isinstance(remote, WebFile) else remote.location
    unreadable = (WrongAnswerError, json.JSONDecodeError, UnicodeDecodeError, SOCKSError, HTTPException)
    try:
        yield
    except (OSError, errors.HTTPError, errors.HFValidationError, *unreadable) as error:
        if isinstance(remote, HubFiles) and (refusal := _refusal(remote, error)):
            raise refusal from error
        if isinstance(error, OSError) and error.filename and not isinstance(error, urllib.error.URLError):
            remedy = "Set HF_HOME or cache_dir to another folder."
            raise InputError(f"Cannot store {name}: {_reason(error)}. {remedy}") from error
        raise UnreachableError(
            f"Cannot download {name}: {_reason(error)}. Repeat the command to carry on, run `magiflow download` "
            f"where there is a network, or set {remote.key} to a local copy."
        ) from error
