"""The progress bar of `run --once`, on a terminal only."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from rich.console import Console, RenderableType
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from icefeed.discovery.offer import Offer
from icefeed.job.job import Job


class _Bar(Progress):
    def __init__(self, job: Job) -> None:
        self._job = job
        self._done = self._in_hand = self._waiting = 0
        self._share_read = 0.0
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

    def begin(self, offer: Offer) -> None:
        self._done += self._in_hand
        self._in_hand = len(offer.files)
        self._waiting = self._job.backlog
        self._share_read = 0

    def get_renderables(self) -> Iterable[RenderableType]:
        if total := self._done + self._in_hand + self._waiting:
            # One batch may be the whole run, so Spark's finished tasks move the bar within it.
            tracker = self._job.session.spark.sparkContext.statusTracker()
            for stage in filter(None, map(tracker.getStageInfo, tracker.getActiveStageIds())):
                self._share_read = max(self._share_read, stage.numCompletedTasks / stage.numTasks)
            done = self._done + int(self._in_hand * self._share_read)
            text = f"{done:,} of {total:,} files, {self._job.totals.rows:,} rows loaded"
            self.update(self.task_ids[0], total=total, completed=done, description=text)
        return super().get_renderables()


@contextmanager
def progress_bar(job: Job) -> Iterator[Callable[[Offer], None]]:
    if not sys.stderr.isatty():
        yield lambda _offer: None
        return
    with _Bar(job) as bar:
        yield bar.begin
