"""Makes one HTTP request to a webhook, whose URL is a secret.

It uses urllib, because urllib3 logs each URL that it asks for.
"""

import base64
import json
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError, URLError
from urllib.parse import unquote_to_bytes, urlsplit
from urllib.request import HTTPRedirectHandler, Request, build_opener

from typing_extensions import override

TIMEOUT_SECONDS = 5.0
_SOCKET_SECONDS = 60  # Only so that a request which nobody waits for comes to an end.


class NotPosted(Exception):
    """The webhook has not taken a post. The message says why, without any part of the URL."""


class NoReply(NotPosted):
    """The webhook has not replied in time, and may yet have taken the post."""

    def __str__(self) -> str:
        return f"it has not replied in {TIMEOUT_SECONDS:g} s"


class _NoRedirects(HTTPRedirectHandler):
    """Makes a redirect an error. Following it would drop the post, and look like a success."""

    @override
    def redirect_request(self, *args: Any, **kwargs: Any) -> None:
        return None


def post_json(url: str, body: Mapping[str, Any]) -> None:
    """Posts the body, or raises NotPosted. It never takes longer than TIMEOUT_SECONDS."""
    outcome: Future[NotPosted | None] = Future()
    # A socket's timeout bounds neither the look-up of a name nor a reply that trickles in.
    threading.Thread(target=lambda: outcome.set_result(_try(url, body)), daemon=True).start()
    try:
        failure = outcome.result(TIMEOUT_SECONDS)
    except TimeoutError:
        raise NoReply from None
    if failure:
        raise failure


def _try(url: str, body: Mapping[str, Any]) -> NotPosted | None:
    """Makes the request, and returns its failure. urllib's own errors may quote the URL."""
    try:
        build_opener(_NoRedirects).open(_request(url, body), timeout=_SOCKET_SECONDS).close()
    except HTTPError as refusal:
        refusal.close()
        return NotPosted(f"it has replied with the status {refusal.code}")
    except URLError as error:
        return NotPosted(f"it cannot be reached ({type(error.reason).__name__})")
    except (OSError, HTTPException, ValueError) as error:
        return NotPosted(f"the request has failed ({type(error).__name__})")
    return None


def _request(url: str, body: Mapping[str, Any]) -> Request:
    """Returns the request. A user and password in the URL become its basic authorization."""
    parts = urlsplit(url)
    login, _, host = parts.netloc.rpartition("@")
    headers = {"Content-Type": "application/json", "User-Agent": "icefeed"}
    if login:
        headers["Authorization"] = "Basic " + base64.b64encode(unquote_to_bytes(login)).decode()
    return Request(parts._replace(netloc=host).geturl(), json.dumps(body).encode(), headers)
