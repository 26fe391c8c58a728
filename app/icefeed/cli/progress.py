"""The progress bar of `run --once`, on a terminal only."""

import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from rich.console import Console, RenderableType
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from icefeed.api import Running


class _Bar(Progress):
    """A bar that asks the running job how far it is each time that it is drawn."""

    def __init__(self, running: Running[Any]) -> None:
        self._running = running
        text = TextColumn("{task.description}")
        super().__init__(
            SpinnerColumn(),
            BarColumn(),
            text,
            TimeElapsedColumn(),
            console=Console(stderr=True),
            transient=True,
            refresh_per_second=4,
        )
        self.add_task("looking for files", total=None)

    def get_renderables(self) -> Iterable[RenderableType]:
        results = self._running.results.values()
        read, left = self._running.progress()
        if not self.task_ids:  # Rich draws once while the bar is being constructed.
            return super().get_renderables()
        total = sum(result.file_count for result in results) + read + left
        if total:
            rows = sum(result.rows_loaded for result in results)
            text = f"{total - left:,} of {total:,} files, {rows:,} rows loaded"
            self.update(self.task_ids[0], total=total, completed=total - left, description=text)
        return super().get_renderables()


def progress_bar(running: Running[Any]) -> AbstractContextManager[object]:
    return _Bar(running) if sys.stderr.isatty() else nullcontext()
