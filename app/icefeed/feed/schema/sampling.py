"""What the first files tell before there is a table: their fields, and a function's columns."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from icefeed.errors import WorkerDied
from icefeed.feed.source import Source
from icefeed.formats.plan import ReadPlan
from icefeed.formats.reader import Piece
from icefeed.logs import log
from icefeed.retry import Retry
from icefeed.schema.types import Struct
from icefeed.storage.files import SourceFile
from icefeed.worker.reading import try_transform

_MOST_PIECES_TRIED = 50

_Map = Callable[[Any, Sequence[Piece]], list[tuple[Struct | None, str | None]]]
"""`Engine.map`, as it is used here: each piece gives the function's columns, or its error."""


class NothingToInfer(Exception):
    """`--once` found neither a table nor a record to make one from."""

    def __init__(self, unreadable_files: int) -> None:
        self.unreadable_files = unreadable_files


class Sampler:
    """Gets a schema from the source's first files.

    With `poll_seconds` it waits until there is a record. Without, it raises NothingToInfer.
    """

    def __init__(
        self,
        source: Source,
        find: Callable[[], list[SourceFile]],
        retry: Retry,
        poll_seconds: float | None,
    ) -> None:
        self._source = source
        self._find = find
        self._retry = retry
        self._poll_seconds = poll_seconds

    def schema(self, infer: Callable[[list[SourceFile]], Struct | None]) -> Struct:
        """Returns what `infer` makes of the files, once that has a field with a type."""
        files = self._sample()
        schema = infer(files)
        if schema and _has_a_type(schema):
            return schema
        if self._poll_seconds is None and schema:  # Such as a header alone, which is no fault.
            raise NothingToInfer(len(self._source.sample(files).failures))
        if self._poll_seconds is None:
            truncating = self._source.sample(files).truncating
            raise NothingToInfer(sum(file.size > 0 and file not in truncating for file in files))
        log.info("Waiting for a file to infer the schema from.")
        while True:
            self._retry.rest(self._poll_seconds)
            earlier_files = files
            files = self._sample()
            if files == earlier_files:
                continue
            schema = infer(files)
            if schema and _has_a_type(schema):
                return schema

    def _sample(self) -> list[SourceFile]:
        files = self._find()
        left_out = self._source.left_out(files)
        return [file for file in files if file not in left_out]


def _has_a_type(schema: Struct) -> bool:
    """Whether the sample had a value for any field."""
    return not all(field.awaited for field in schema.fields)


def computed_columns(
    map_: _Map, source: Source, plan: ReadPlan, pieces: Sequence[Piece]
) -> Struct | None:
    """Returns the columns that `transform.python` gives for the first rows that it accepts."""
    for piece in pieces[:_MOST_PIECES_TRIED]:
        if not piece.size:
            continue
        try:
            ((computed, error),) = map_(partial(try_transform, plan, source.stores), [piece])
        except WorkerDied:
            continue  # The load finds out whether this file is to blame.
        if computed:
            return computed
        if error:
            log.warning(
                "%s is left out of the sample: %s.", piece.file.url, plan.policy.redact(error)
            )
    return None
