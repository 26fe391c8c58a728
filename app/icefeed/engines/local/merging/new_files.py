"""Keeps track of the files that workers write into a table, even if a worker dies meanwhile."""

import json
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from typing_extensions import override

from icefeed.engines.local.merging.folder import blaming_the_folder
from icefeed.worker.layout import TableLayout


@dataclass(frozen=True)
class _NotingLayout(TableLayout):
    """A layout that appends each new file's URL to a list on disk, before the file exists."""

    notes: Path = field(kw_only=True)

    @override
    def new_url(self, partition_folders: str = "", suffix: str = ".parquet") -> str:
        url = super().new_url(partition_folders, suffix)
        with blaming_the_folder(self.notes), self.notes.open("a") as notes:
            notes.write(json.dumps(url) + "\n")
        return url


class NewFiles:
    """The files that some tasks write into one table. `close` deletes them unless they are kept."""

    def __init__(self, folder: Path, remove: Callable[[Sequence[str]], None]) -> None:
        self._notes = folder / f"{uuid.uuid4().hex}.urls"
        self._remove = remove
        self._are_kept = False

    def through(self, layout: TableLayout) -> TableLayout:
        """Returns the layout that the tasks must write with."""
        return _NotingLayout(**vars(layout), notes=self._notes)

    def keep(self) -> None:
        """Hands the files over to whatever is staged with them."""
        self._are_kept = True

    def close(self) -> None:
        if not self._are_kept and self._notes.exists():
            *lines, _unfinished = self._notes.read_text().split("\n")
            self._remove([json.loads(line) for line in lines])
