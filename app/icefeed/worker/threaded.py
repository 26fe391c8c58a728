"""Several writers for one large file, each with a thread and data files of its own."""

from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, ExitStack

import pyarrow as pa

from icefeed.worker.layout import TableLayout
from icefeed.worker.parquet import DataFile, TableWriter

_MOST_WRITERS = 3  # Each holds a row group.


class ThreadedWriter(AbstractContextManager["ThreadedWriter"]):
    """Does what a TableWriter does, by handing each batch of rows to an idle one of several."""

    def __init__(self, layout: TableLayout, cores: int) -> None:
        self.files: list[DataFile] = []
        self._idle = [TableWriter(layout) for _ in range(min(cores, _MOST_WRITERS))]
        self._writers = list(self._idle)
        self._busy: dict[Future[None], TableWriter] = {}
        self._threads = ThreadPoolExecutor(len(self._writers))

    def write(self, rows: pa.RecordBatch) -> None:
        if not self._idle:
            for done in wait(self._busy, return_when=FIRST_COMPLETED).done:
                done.result()
                self._idle.append(self._busy.pop(done))
        writer = self._idle.pop()
        self._busy[self._threads.submit(writer.write, rows)] = writer

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        try:
            # An error that is raised inside the writers' contexts has them abandon their files.
            with ExitStack() as contexts:
                for writer in self._writers:
                    contexts.enter_context(writer)
                self._threads.shutdown()
                if error:
                    raise error
                for done in self._busy:
                    done.result()
        finally:
            self.files += (file for writer in self._writers for file in writer.files)
