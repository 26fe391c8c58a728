"""The names under which `api/feed.py` calls `reload`, `undo` and `verify --accept`."""

from collections.abc import Sequence

from icefeed.commands.named_files import check_can_take_rows_back, check_usage
from icefeed.commands.reload import Reloader
from icefeed.commands.undo import Undoer
from icefeed.commands.verify import accept_row_count
from icefeed.feed.feed import OpenFeed
from icefeed.feed.report import Result

__all__ = ["Amender", "check_can_take_rows_back", "check_usage"]


class Amender:
    """Hands each call to its command."""

    def __init__(self, feed: OpenFeed) -> None:
        self._feed = feed

    def reload(self, globs: Sequence[str]) -> Result:
        return Reloader(self._feed).reload(globs)

    def undo(self, globs: Sequence[str], keeps_rows: bool) -> Result:
        return Undoer(self._feed).undo(globs, keeps_rows)

    def accept_rows(self) -> int:
        return accept_row_count(self._feed)
