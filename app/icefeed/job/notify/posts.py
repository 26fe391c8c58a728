"""What the webhook is told. A post has names and counts, and no value of any file."""

import html
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from enum import StrEnum
from typing import Any

from icefeed.logs import printable

MOST_NAMED = 10


class Kind(StrEnum):
    """What a post is about. Programs read these words, and they are stored."""

    FEED_FAILED = "feed_failed"
    FEED_RECOVERED = "feed_recovered"
    FILES_FAILED = "files_failed"
    ROWS_REJECTED = "rows_rejected"
    MESSAGES_REJECTED = "messages_rejected"
    FIELDS_CHANGED = "fields_changed"
    TOO_FEW_ROWS = "too_few_rows"
    FILE_OVERDUE = "file_overdue"


@dataclass(frozen=True)
class Post:
    """One piece of news about a feed."""

    kind: str
    """A Kind, unless a later release has stored the post."""
    text: str
    """In Slack's markup. It follows the feed's name."""
    details: dict[str, Any] = field(default_factory=dict)
    time: datetime = field(default_factory=lambda: datetime.now(UTC))
    """When it was noticed, which may be long before it is posted."""

    def body(self, job: str) -> dict[str, Any]:
        return {
            "text": f"icefeed {literal(job)}: {self.text}",
            "kind": self.kind,
            "job": job,
            "time": f"{self.time:%Y-%m-%dT%H:%M:%SZ}",
            **self.details,
        }


def literal(text: str) -> str:
    """Returns the text as code in Slack's markup, where it can neither format, link nor mention."""
    escaped = html.escape(printable(text), quote=False).replace("`", r"\x60")
    return f"`{escaped}`"


def bullets(lines: Sequence[str], total: int) -> str:
    """Returns a list of these lines, which are the first of `total`."""
    more = [f"and {total - len(lines):,} more"] if total > len(lines) else []
    return "".join(f"\n• {line}" for line in (*lines, *more))
