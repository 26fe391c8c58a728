"""What the first files tell before there is a table: their fields, and a function's columns."""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any, cast

from icefeed.config.settings import Settings
from icefeed.errors import WorkerDied
from icefeed.feed.source import Source
from icefeed.formats.plan import Policy, ReadPlan
from icefeed.formats.reader import Piece
from icefeed.formats.refitting import Misfits, add_misfits, misfits_of, refitted
from icefeed.logs import log
from icefeed.retry import Retry
from icefeed.schema.types import NULL, Struct, folded, paths_of
from icefeed.staging.reading import try_transform
from icefeed.storage.files import SourceFile
from icefeed.storage.redirected import Redirected
from icefeed.storage.store import Store, Stores

_MOST_TRIED = 50

_Map = Callable[[Any, Sequence[Piece]], list[tuple[Struct | None, str | None]]]


class NothingToInfer(Exception):
    """`--once` found neither a table nor a record to make one from."""

    def __init__(self, unreadable_files: int) -> None:
        self.unreadable_files = unreadable_files


class Sampler:
    """With `poll_seconds`, it waits until there is a record."""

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

    def schema(self, of: Callable[[list[SourceFile]], Struct | None]) -> Struct:
        files = self._sample()
        if (schema := of(files)) and _has_a_type(schema):
            return schema
        if self._poll_seconds is None and schema:  # Such as a header alone, which is no fault.
            raise NothingToInfer(len(self._source.sample(files).failures))
        if self._poll_seconds is None:
            raise NothingToInfer(sum(file.size > 0 for file in files))
        log.info("Waiting for a file to infer the schema from.")
        while True:
            self._retry.rest(self._poll_seconds)
            sampled, files = files, self._sample()
            if files != sampled and (schema := of(files)) and _has_a_type(schema):
                return schema

    def _sample(self) -> list[SourceFile]:
        left_out = self._source.left_out(files := self._find())
        return [file for file in files if file not in left_out]


def inferred_from_all(
    map_: Callable[[Any, Sequence[Piece]], list[Misfits]],
    settings: Settings,
    source: Source,
    files: Sequence[SourceFile],
    copies: Mapping[SourceFile, SourceFile] | None = None,
) -> Struct | None:
    """Like `Source.infer`, but with types that every value of every file fits.

    The workers read all the files for a trial, once more each time that a type has to change.
    `copies` are read in place of the files that have been moved.
    """
    if copies:
        source = copy(source)
        source.stores = partial(_redirected, source.stores, copies)
    if (schema := source.infer(files)) is None:
        return None
    overlay = settings.source.overlay or Struct(())
    declared = {
        folded(path)
        for path, field in paths_of(overlay)
        if field.type != NULL or field.format or field.rules
    }
    pieces = [Piece(file) for file in files if file.size]
    names_zone = settings.source.timezone is not None
    misfits: Misfits = {}
    while True:
        plan = replace(
            source.plan(schema), policy=Policy(missing_fields="allow", names_zone=names_zone)
        )
        refusing: set[str] = set()
        for found in _surviving(map_, partial(misfits_of, plan, source.stores), pieces):
            add_misfits(misfits, found)
            refusing.update(path for path in found if folded(path) not in declared)
        now = {path: misfits[path] for path in refusing}
        if (wider := refitted(schema, now, names_zone)) == schema:
            return schema
        schema = wider


def _redirected(stores: Stores, copies: Mapping[SourceFile, SourceFile], url: str) -> Store:
    return cast(Store, Redirected(stores(url), copies))


def _surviving(
    map_: Callable[[Any, Sequence[Piece]], list[Misfits]], read: Any, pieces: Sequence[Piece]
) -> list[Misfits]:
    """Passes over a file that ends its worker, which the load will fail."""
    try:
        return map_(read, pieces)
    except WorkerDied:
        if len(pieces) == 1:
            return []
    half = len(pieces) // 2
    return _surviving(map_, read, pieces[:half]) + _surviving(map_, read, pieces[half:])


def _has_a_type(schema: Struct) -> bool:
    return not all(field.awaited for field in schema.fields)


def computed_columns(
    map_: _Map, source: Source, plan: ReadPlan, pieces: Sequence[Piece]
) -> Struct | None:
    """Those that `transform.python` gives for the first rows on which it does not raise."""
    for piece in (piece for piece in pieces[:_MOST_TRIED] if piece.size):
        try:
            ((computed, error),) = map_(partial(try_transform, plan, source.stores), [piece])
        except WorkerDied:
            continue  # The load finds out whether this file is to blame.
        if computed:
            return computed
        if error:
            log.warning(
                "%s is left out of the sample: %s.", piece.file.url, plan.policy.told(error)
            )
    return None
