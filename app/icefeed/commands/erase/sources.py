"""Finds the files in the source and the archives that hold some values. It only reads them."""

import os
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import chain

import pyarrow.compute as pc

from icefeed.commands.status import Finding
from icefeed.feed.feed import OpenFeed
from icefeed.formats.plan import Findings, Policy, ReadPlan
from icefeed.formats.reader import Piece, Reader
from icefeed.formats.rows.fitting import Part
from icefeed.schema.causes import mask_content
from icefeed.schema.erased import ErasedValues, have_hashes, values_at
from icefeed.schema.types import Struct
from icefeed.storage.files import SourceFile, is_local, local_path
from icefeed.storage.store import Store
from icefeed.worker.erased import Relation, plan_for_column, relation_of, scalar_path
from icefeed.worker.receipts import FILE_FAULTS
from icefeed.worker.tasks import Task, pack


def search_files(feed: OpenFeed, plan: ReadPlan, values: ErasedValues) -> list[Finding]:
    """Returns the files that hold the values, and those that could not be searched."""
    source = feed.source
    findings = []
    files = list(_archived(feed))
    if source.selection.folders and not source.selection.is_guessing:
        files += source.selection.files(source.store, with_hidden_names=True)
    else:
        findings.append(Finding("not_searched", None, "the source: the config names no folder"))
    tasks = pack([Piece(file) for file in dict.fromkeys(files) if file.size], feed.engine.cores)
    has_sql = bool(feed.settings.transform.sql)
    search = partial(_search, source.store, _search_plan(plan, values), values, has_sql)
    findings += (finding for found in feed.engine.map(search, tasks) for finding in found)
    return sorted(findings, key=lambda finding: finding.path or "")


def _search_plan(plan: ReadPlan, values: ErasedValues) -> ReadPlan:
    """Returns a plan that gives the column, as `transform.python` computes it if that is set."""
    if not plan.transform:
        return plan_for_column(plan, values)
    column = Struct((replace(values.path[0], fed=True),))
    transform = replace(plan.transform, schema=column)
    return replace(plan, transform=transform, policy=Policy(missing_fields="allow"))


def _archived(feed: OpenFeed) -> Iterator[SourceFile]:
    for folder in feed.archive.folders:
        if not is_local(folder) or os.path.isdir(local_path(folder)):
            yield from feed.source.store.list(folder, lambda _folder: True)


def _search(
    store: Store, plan: ReadPlan, values: ErasedValues, has_sql: bool, task: Task
) -> list[Finding]:
    """Runs on a worker."""
    findings = []
    reader = Reader(plan)
    for piece in task.pieces:
        url = piece.file.url
        try:
            with store.open(piece.file) as stream:
                parts = reader.parts(replace(piece, spare_cores=0), stream, Findings())
                holds = any(_holds(part, plan, values, has_sql) for part in parts)
        except FILE_FAULTS as fault:
            findings.append(Finding("not_searched", url, mask_content(values.blank(str(fault)))))
        else:
            if holds:
                findings.append(Finding("holds", url, "it has a record of one of the values"))
    return findings


def _holds(part: Part, plan: ReadPlan, values: ErasedValues, has_sql: bool) -> bool:
    """Whether a record has a value in its column or, if that is not known, in its text."""
    assert part.record
    without_column = range(len(part.rows))
    if path := scalar_path(plan.row_schema, values.column):
        column = values_at(part.rows, path)
        if have_hashes(column, values.salt, values.hashes).any():
            return True
        if not has_sql:  # It may change the column.
            without_column = pc.indices_nonzero(column.is_null()).to_pylist()
    records = chain((reject.record for reject in part.rejects), map(part.record, without_column))
    return any(relation_of(values, record.text, set()) != Relation.NONE for record in records)
