"""Completes the commands that messages advise, so that they can be pasted into a shell.

A message says `icefeed retry` or `icefeed retry CONF`, and the ledger stores it so. Only the
command line knows the config's path, which may have changed by the time that the message is shown.
"""

import logging
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from icefeed.logs import log, named_feed

_COMMAND = re.compile(r"`icefeed (?!init\b)((?:aws )?[a-z]+)(?: CONF\b)?((?: [^`]*)?)`")
# The arguments that name the config: empty for the default one, and None until it is known.
_config_words: list[str] | None = None


def remember_config(conf: Path | None) -> None:
    """Remembers the config's path as the user has given it, for `pasteable`."""
    global _config_words
    _config_words = [str(conf)] if conf else []


def pasteable(text: str) -> str:
    """Puts the config, and one of several feeds, into each command in the text."""
    if _config_words is None:
        return text
    words = _config_words

    def completed(match: re.Match[str]) -> str:
        command, rest = match.groups()
        feed = None if command.startswith("aws ") else named_feed()
        start = shlex.join(["icefeed", *command.split(), *words])
        end = f" --feed {shlex.quote(feed)}" if feed else ""
        return f"`{start}{rest}{end}`"

    return _COMMAND.sub(completed, text)


@contextmanager
def completing_in_log() -> Iterator[None]:
    """Completes the commands in the log while one command line runs."""
    global _config_words
    log.addFilter(_complete_log_record)
    try:
        yield
    finally:
        log.removeFilter(_complete_log_record)
        _config_words = None


def _complete_log_record(record: logging.LogRecord) -> bool:
    record.msg = pasteable(record.getMessage())
    record.args = None
    return True
