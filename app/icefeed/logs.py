"""Log set-up. Whatever is printed passes through here, so it holds no secret or control code."""

import json
import logging
import os
import re
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime

log = logging.getLogger("icefeed")

SECRET_KEYS = (
    r"secret|password|token|credential$|access.?key|(sse|encryption)\.key|external.?id"
    r"|authorization|api.?key|account\.key|private.?key"
)
_SECRET_KEY = re.compile(SECRET_KEYS, re.IGNORECASE)
_SECRET_IN_URL = re.compile(r"(?<=://)[^/\s:@]+:[^\s@]+(?=@)|(?<=password=)[^&;\s]+", re.IGNORECASE)
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# Masking a value such as "true" or "test" would garble ordinary messages.
_SHORTEST_SECRET = 8
_secrets: set[str] = set()
_latest_vended: deque[str] = deque(maxlen=256)  # A catalog may hand out new keys with every reply.
_labels: dict[str, str] = {}
_feed: ContextVar[str | None] = ContextVar("feed", default=None)


def name_job(job: str) -> None:
    """For JSON logs, which are read together with other jobs'."""
    _labels["job"] = job


@contextmanager
def naming(feed: str | None) -> Iterator[None]:
    """Meanwhile, this thread's lines begin with the name of one of several feeds."""
    before = _feed.set(feed)
    try:
        yield
    finally:
        _feed.reset(before)


def named_feed() -> str | None:
    """Returns the name that `naming` has given this thread, if any."""
    return _feed.get()


def _with_feed(record: logging.LogRecord) -> bool:
    if feed := _feed.get():
        record.msg, record.args, record.feed = "%s: %s", (feed, record.getMessage()), feed
    return True


log.addFilter(_with_feed)


def hide_secrets(settings: Mapping[str, str], are_vended: bool = False) -> None:
    """From now on, mask the values of those settings whose names suggest a secret."""
    found = {v for k, v in settings.items() if _SECRET_KEY.search(k) and len(v) >= _SHORTEST_SECRET}
    if are_vended:
        _latest_vended.extend(found.difference(_latest_vended))
    else:
        _secrets.update(found)


def redacted(text: str) -> str:
    for secret in (*_secrets, *_latest_vended):
        text = text.replace(secret, "***")
    return _SECRET_IN_URL.sub("***", text)


def printable(text: str) -> str:
    """Spell out control characters, so that a file's text cannot forge a line or move a cursor."""
    return _CONTROL.sub(lambda match: ascii(match.group())[1:-1], text)


def lasting(seconds: float) -> str:
    """In the largest unit of which there are two."""
    units = ((86400, "day"), (3600, "hour"), (60, "minute"))
    size, unit = next((one for one in units if seconds >= 2 * one[0]), (1, "second"))
    return counted(int(max(seconds, 0) / size), unit)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


class _Handler(logging.Handler):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def emit(self, record: logging.LogRecord) -> None:
        time = datetime.fromtimestamp(record.created, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        message = redacted(self.format(record))
        if self._as_json:
            labels = {"job": record.feed} if hasattr(record, "feed") else _labels
            entry = {"time": time, "level": record.levelname, **labels, "message": message}
            line = json.dumps(entry)
        else:
            line = f"{time} {record.levelname} {printable(message)}"
        try:
            # Looked up each time, because the progress bar swaps the stream while it is shown.
            print(line, file=sys.stderr, flush=True)
        except OSError:
            # The log's reader has gone, which must not end the thread that had something to say.
            self.handleError(record)


def logs_as_json() -> bool:
    return os.environ.get("LOG_FORMAT", "").lower() == "json"


def set_up_logging() -> None:
    hide_secrets(os.environ)
    level = os.environ.get("LOG_LEVEL", "INFO").upper()
    known = logging.getLevelNamesMapping()
    log.handlers = [_Handler(logs_as_json())]
    log.setLevel(known.get(level, logging.INFO))
    log.propagate = False
    if not (logging.root.handlers or log.isEnabledFor(logging.DEBUG)):
        # py4j prints a stack trace there for each failure that it also raises.
        logging.root.addHandler(logging.NullHandler())
    if level not in known:
        log.warning("LOG_LEVEL=%s is unknown; use DEBUG, INFO, WARNING or ERROR.", level)
