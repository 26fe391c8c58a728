"""What the webhook has heard of a feed and has yet to hear, kept from one process to the next."""

import tempfile
import time
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from icefeed.config.settings import Settings
from icefeed.errors import IcefeedError, NeedsSpark
from icefeed.job.notify.posts import Post
from icefeed.ledger.keys import hash_key
from icefeed.logs import log
from icefeed.storage.files import cache_folder
from icefeed.tables.table import Table

_Record = TypeVar("_Record", bound=BaseModel)
_KEY_PREFIX = "icefeed.notify.memory."


class Memory(BaseModel):
    """The state of a feed's posts. The names of the fields are stored."""

    changed_at: float = 0
    ongoing: list[str] = []
    """The kinds of lasting trouble that have begun and not ended."""
    waiting: dict[str, Post] = {}
    """The posts that are yet to be made, by their kinds."""
    posted_at: dict[str, float] = {}
    """When each kind was last posted."""


class MemoryStore:
    """Keeps a feed's `Memory` in two places, and believes the newer copy.

    A file serves while no table can be opened, and the ledger where no file outlives a run.
    """

    def __init__(self, settings: Settings, name: str) -> None:
        destination = settings.destination
        catalog = (destination.warehouse, destination.catalog, settings.catalog.get("uri"))
        self._path = cache_folder() / "notify" / f"{hash_key(repr((name, catalog))).hex()}.json"
        self._key = _KEY_PREFIX + name
        self._known = Memory()
        self._has_warned = False

    def read(self, ledger: Table | None) -> Memory:
        """Returns a copy of the newest memory, to be changed and given to `write`."""
        copies = (self._known, self._in_file(), self._on_ledger(ledger))
        self._known = max(copies, key=lambda copy: copy.changed_at)
        return self._known.model_copy(deep=True)

    def write(self, memory: Memory, ledger: Table | None) -> None:
        """Stores the memory in each place that has another."""
        if memory != self._known:
            memory.changed_at = max(time.time(), self._known.changed_at + 0.001)
            self._known = memory
        if memory != self._in_file():
            self._write_file(memory)
        if ledger and memory != self._on_ledger(ledger):
            write_record(ledger, self._key, memory)

    def _on_ledger(self, ledger: Table | None) -> Memory:
        return (ledger and read_record(ledger, self._key, Memory)) or Memory()

    def _in_file(self) -> Memory:
        """Returns the file's memory. Like any cache, one that is of no use counts as empty."""
        try:
            return Memory.model_validate_json(self._path.read_bytes())
        except (OSError, ValidationError):
            return Memory()

    def _write_file(self, memory: Memory) -> None:
        folder = self._path.parent
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("wb", dir=folder, delete=False) as draft:
                draft.write(memory.model_dump_json().encode())
            Path(draft.name).replace(self._path)
        except OSError as error:
            if not self._has_warned:
                log.warning(
                    "notify.webhook may hear of a failure at each run, as its state cannot be "
                    "kept: %s. Set XDG_CACHE_HOME to a folder that can be written.",
                    error,
                )
            self._has_warned = True


def read_record(ledger: Table, key: str, kind: type[_Record]) -> _Record | None:
    """Returns the record in a property of the ledger, as of its last refresh, if there is one."""
    try:
        text = ledger.properties().get(key)
        return kind.model_validate_json(text) if text else None
    except (IcefeedError, ValidationError) as fault:
        log.info("What notify.webhook has heard is not read from the ledger: %s", fault)
        return None


def write_record(ledger: Table, key: str, record: BaseModel) -> None:
    """Stores a record in a property of the ledger. A failure is only logged, as no row needs it."""
    try:
        ledger.set_properties({key: record.model_dump_json()})
    except (IcefeedError, NeedsSpark) as fault:
        log.info("What notify.webhook has heard is not noted in the ledger: %s", fault)
