"""The first records of some files, for inference."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from typing import Any

from icefeed.errors import BrokenFile, FileGone
from icefeed.formats.bytes.compression import error_in_member, members
from icefeed.formats.changes.rows import change_rows
from icefeed.formats.chunks import Parser
from icefeed.formats.isolation import read_apart
from icefeed.formats.plan import Chunk, Findings, ReadPlan
from icefeed.formats.rows.path_fields import path_values
from icefeed.schema.infer import merged_struct, observed_struct
from icefeed.schema.own_columns import OF_CHANGES
from icefeed.schema.text import Cell
from icefeed.schema.types import Struct, folded
from icefeed.storage.files import SourceFile
from icefeed.storage.store import Readable, Stores

SAMPLED_FILES = 50
SAMPLED_RECORDS = 100_000


@dataclass
class Sample:
    files: list[SourceFile] = field(default_factory=list)
    records: list[dict[str, Any]] = field(default_factory=list)
    """Of text files; typed ones give `own_schema` instead."""
    own_schema: Struct = field(default_factory=lambda: Struct(()))
    names: list[set[str]] = field(default_factory=list)
    """Of each file's columns."""
    from_paths: Struct = field(default_factory=lambda: Struct(()))
    settings: dict[str, set[Any]] = field(default_factory=lambda: defaultdict(set))
    """What was detected, in any of the files."""
    failures: list[tuple[SourceFile, Exception]] = field(default_factory=list)

    @property
    def records_each(self) -> int:
        return SAMPLED_RECORDS // max(len(self.files), 1)


def take_sample(files: Sequence[SourceFile], stores: Stores, plan: ReadPlan) -> Sample:
    """From files spread evenly over the list. The plan's schema plays no part."""
    candidates = [file for file in files if file.size]
    count = min(len(candidates), SAMPLED_FILES)
    sample, paths = Sample(), []
    has_op_header = False
    for index in range(count):
        file = candidates[index * (len(candidates) - 1) // max(count - 1, 1)]
        try:
            path_values(file.url, plan)
            read = partial(_sampled, file, stores, plan, SAMPLED_RECORDS // count)
            records, names, found = read_apart(plan.options.format, read)
        except (BrokenFile, FileGone) as error:
            sample.failures.append((file, error))
            continue
        if records or found.own_schema:
            for member in names:
                values = path_values(file.url, plan, member)
                paths.append({name: value and Cell(value) for name, value in values.items()})
        has_op_header |= found.detected.get("", {}).get("op") == "Op"
        sample.files.append(file)
        sample.records += records
        own = found.own_schema.by_name if found.own_schema else {k for r in records for k in r}
        sample.names.append(set(map(folded, own)))
        sample.own_schema = merged_struct(sample.own_schema, found.own_schema or Struct(()))
        for key, value in found.settings.items():
            sample.settings[key].add(value)
    sample.from_paths = observed_struct(paths, plan.policy.names_zone)
    is_in_doubt = plan.options.header is None and sample.settings.get("header") == {True, False}
    if is_in_doubt and plan.options.changes == "dms" and not has_op_header:
        # DMS writes a header in all files or in none, and a row of text may look like one.
        options = replace(plan.options, header=False)
        return take_sample(files, stores, replace(plan, options=options))
    return sample


def _sampled(
    file: SourceFile, stores: Stores, plan: ReadPlan, most: int
) -> tuple[list[dict[str, Any]], list[str | None], Findings]:
    """Also returns the names of the members that were read."""
    parser, found = Parser(plan.options, None, keeps_unknown=True), Findings(file=file)
    names: list[str | None] = []

    def all_chunks(stream: Readable) -> Iterator[Chunk]:
        for member in members(stream, plan.options.format, plan.options.exclude):
            names.append(member.name)
            try:
                yield from parser.chunks(member, (), found)
            except BrokenFile as error:
                if member.name is None:
                    raise
                raise error_in_member(member.name, error) from error

    with stores(file.url).open(file) as stream:
        chunks = all_chunks(stream)
        records = _first_records(change_rows(chunks, plan.options, None, file, found), most, found)
    for record, name in product(records if plan.options.changes else (), OF_CHANGES):
        record.pop(name)
    return records, names, found


def _first_records(chunks: Iterator[Chunk], most: int, found: Findings) -> list[dict[str, Any]]:
    records: list[dict[str, Any]] = []
    for chunk in chunks:
        if found.own_schema or len(records) >= most:
            break
        if chunk.batch is None:
            records += map(chunk.values, range(min(chunk.length, most - len(records))))
            continue
        rows = chunk.batch.slice(0, most - len(records)).to_pylist()
        records.append(dict.fromkeys(chunk.batch.schema.names))  # A header alone names them.
        records += (
            {name: Cell(text) if text else None for name, text in row.items()} for row in rows
        )
    return records
