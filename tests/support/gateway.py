"""Stands before moto, to refuse, drop and record requests. Executors go through it too."""

import http.client
import json
import re
from urllib.parse import urlsplit

from tests.support.servers import Server

HANG_UP = "hang up"
_SIGNATURE = re.compile(r"Credential=(\w+)/\d+/[\w-]+/(\w+)/")
_NOT_PASSED_ON = {"connection", "transfer-encoding", "expect", "content-length"}


class Gateway(Server):
    def __init__(self, behind):
        self.refuse = lambda _request: None
        """Gives an error's code or status, or HANG_UP, for a request that is not to pass."""
        self.edit = lambda _request, body: body
        """May give None, to lose the reply to a request that has passed."""
        self.tamper = lambda _request, headers, body: (headers, body)
        self.requests = []
        self._behind = urlsplit(behind).netloc
        super().__init__()

    def answer(self, request):
        signed = _SIGNATURE.search(request.headers.get("Authorization", ""))
        request.key_id, request.service = signed.groups() if signed else (None, "sts")
        self.requests.append(request)
        if code := self.refuse(request):
            return None if code == HANG_UP else _error(request, code)
        connection = http.client.HTTPConnection(self._behind)
        connection.request(request.method, request.path, request.body, _passed(request.headers))
        reply = connection.getresponse()
        headers, body = _passed(reply.headers), self.edit(request, reply.read())
        connection.close()
        if body is None:
            return None
        if request.method == "HEAD":
            headers["Content-Length"] = reply.headers.get("Content-Length", 0)
        return reply.status, *self.tamper(request, headers, body)


def _passed(headers):
    return {name: value for name, value in headers.items() if name.lower() not in _NOT_PASSED_ON}


def _error(request, code):
    if isinstance(code, int):
        return code, {}, b""
    status = {"SlowDown": 503, "InternalServiceException": 500, "AccessDenied": 403}.get(code, 400)
    if request.service in ("sqs", "glue"):
        return status, {}, json.dumps({"__type": code}).encode()
    error = f"<Error><Code>{code}</Code><Message>Access Denied</Message></Error>"
    text = error if request.service == "s3" else f"<ErrorResponse>{error}</ErrorResponse>"
    return status, {}, b"" if request.method == "HEAD" else text.encode()
