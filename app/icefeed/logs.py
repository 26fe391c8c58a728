"""The log, and helpers for text that people read.

Whatever is printed passes through here, so that it holds no secret and no control character.
"""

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
    r"|authorization|api.?key|account\.key|private.?key|webhook|passphrase"
)
"""A regular expression that finds the names of settings whose values are secret."""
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
    """Adds the job's name to each line of a JSON log, which is read together with other jobs'."""
    _labels["job"] = job


@contextmanager
def log_prefix(feed: str | None) -> Iterator[None]:
    """Starts this thread's log lines with the feed's name, while the context lasts."""
    token = _feed.set(feed)
    try:
        yield
    finally:
        _feed.reset(token)


def named_feed() -> str | None:
    """Returns the name that `log_prefix` has given this thread, if any."""
    return _feed.get()


def _prefix_with_feed(record: logging.LogRecord) -> bool:
    if feed := _feed.get():
        message = record.getMessage()
        record.msg = "%s: %s"
        record.args = (feed, message)
        record.feed = feed
    return True


def _mask_secrets(record: logging.LogRecord) -> bool:
    """Masks the message here, since a program that uses the API has handlers of its own."""
    record.msg = redacted(record.getMessage())
    record.args = ()
    return True


log.addFilter(_prefix_with_feed)
log.addFilter(_mask_secrets)


def hide_secrets(settings: Mapping[str, str], are_vended: bool = False) -> None:
    """Has `redacted` mask the values of those settings whose names suggest a secret.

    `are_vended` is for a catalog's temporary keys, of which only the latest are remembered.
    """
    secrets = {
        value
        for key, value in settings.items()
        if _SECRET_KEY.search(key) and len(value) >= _SHORTEST_SECRET
    }
    if are_vended:
        _latest_vended.extend(secrets.difference(_latest_vended))
    else:
        _secrets.update(secrets)


def redacted(text: str) -> str:
    """Returns the text with `***` for each known secret, and for any password in a URL."""
    for secret in (*_secrets, *_latest_vended):
        text = text.replace(secret, "***")
    return _SECRET_IN_URL.sub("***", text)


def printable(text: str) -> str:
    """Spells out control characters, so a file's text cannot forge a line or move a cursor."""
    return _CONTROL.sub(lambda match: ascii(match.group())[1:-1], text)


def format_duration(seconds: float) -> str:
    """Returns a duration such as "90 minutes", in the largest unit of which there are two."""
    for unit, unit_seconds in {"day": 86400, "hour": 3600, "minute": 60}.items():
        if seconds >= 2 * unit_seconds:
            return counted(int(seconds / unit_seconds), unit)
    return counted(int(max(seconds, 0)), "second")


def counted(number: int, noun: str) -> str:
    """Returns the number with its noun, such as "1 file" or "1,200 files"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


class _Handler(logging.Handler):
    """Writes each record to stderr as one line of text or JSON, with its secrets masked."""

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
    """Sends the log to stderr, as LOG_LEVEL and LOG_FORMAT say."""
    hide_secrets(os.environ)
    level = os.environ.get("LOG_LEVEL", "INFO").upper()
    known = logging.getLevelNamesMapping()
    log.handlers = [_Handler(logs_as_json())]
    log.setLevel(known.get(level, logging.INFO))
    log.propagate = False
    if not (logging.root.handlers or log.isEnabledFor(logging.DEBUG)):
        # py4j logs a stack trace to the root logger for each failure that it also raises.
        logging.root.addHandler(logging.NullHandler())
    if level not in known:
        log.warning("LOG_LEVEL=%s is unknown; use DEBUG, INFO, WARNING or ERROR.", level)
