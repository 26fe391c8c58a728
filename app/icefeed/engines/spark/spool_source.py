"""The streaming query's source, which only passes on the lines of the driver's spool files.

For each trigger the driver writes a spool file, with a line for each file that is to be loaded.

Spark runs it in a process that `--py-files` does not reach, so it is pickled by value and must
import nothing of icefeed's.
"""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pyspark.sql.datasource import DataSource, SimpleDataSourceStreamReader

# An idle query asks again at once, so the wait happens here.
_WAIT_SECONDS = 1.0
_POLL_SECONDS = 0.02

_Offset = dict[str, Any]
_Rows = Iterator[tuple[str]]


class SpoolReader(SimpleDataSourceStreamReader):
    """Reads each new spool file as one micro-batch. An offset is the name of the last one."""

    def __init__(self, folder: str) -> None:
        self._folder = folder

    def initialOffset(self) -> _Offset:
        return {"spool": ""}

    def read(self, start: _Offset) -> tuple[_Rows, _Offset]:
        deadline = time.monotonic() + _WAIT_SECONDS
        while time.monotonic() < deadline:
            for name in os.listdir(self._folder):
                if name.endswith(".spool") and name != start["spool"]:
                    path = os.path.join(self._folder, name)
                    # The driver may just have withdrawn it.
                    with suppress(FileNotFoundError), open(path) as spool:
                        return iter([(line,) for line in spool]), {"spool": name}
            time.sleep(_POLL_SECONDS)
        return iter([]), start

    def readBetweenOffsets(self, start: _Offset, end: _Offset) -> _Rows:
        """Replays nothing: the ledger knows what became of those files, and they come again."""
        return iter([])


class SpoolSource(DataSource):
    """The data source `icefeed`. Its option `spool` names the folder of the spool files."""

    @classmethod
    def name(cls) -> str:
        return "icefeed"

    def schema(self) -> str:
        return "descriptor string"

    def simpleStreamReader(self, schema: Any) -> SpoolReader:
        return SpoolReader(self.options["spool"])
