"""Completes the commands that messages advise, so that they can be pasted into a shell.

A message has `icefeed retry` or `icefeed retry CONF`, as the ledger keeps it: only the command line
knows the path of the config, which may be another one by the time that the message is shown.
"""

import logging
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from icefeed.logs import log, named_feed

_COMMAND = re.compile(r"`icefeed (?!init\b)((?:aws )?[a-z]+)(?: CONF\b)?((?: [^`]*)?)`")
# The words that name the config. They are none if it is the default one.
_config: list[str] | None = None


def name_config(conf: Path | None) -> None:
    """Takes note of the config as the user has named it."""
    global _config
    _config = [str(conf)] if conf else []


def pasteable(text: str) -> str:
    """Puts the config, and one of several feeds, into each command in the text."""
    if _config is None:
        return text
    words = _config

    def completed(found: re.Match[str]) -> str:
        command, rest = found.groups()
        feed = None if command.startswith("aws ") else named_feed()
        start = shlex.join(["icefeed", *command.split(), *words])
        end = f" --feed {shlex.quote(feed)}" if feed else ""
        return f"`{start}{rest}{end}`"

    return _COMMAND.sub(completed, text)


@contextmanager
def in_the_log() -> Iterator[None]:
    """Completes the commands in the log while one command line runs."""
    global _config
    log.addFilter(_completed)
    try:
        yield
    finally:
        log.removeFilter(_completed)
        _config = None


def _completed(record: logging.LogRecord) -> bool:
    record.msg = pasteable(record.getMessage())
    record.args = None
    return True
