"""Samples the first records of some files, from which a schema is inferred."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from icefeed.errors import BrokenFile, FileGone
from icefeed.formats.bytes.compression import error_in_member, members
from icefeed.formats.changes.rows import change_rows
from icefeed.formats.chunks import Parser
from icefeed.formats.isolation import read_isolated
from icefeed.formats.plan import Chunk, Findings, ReadPlan
from icefeed.formats.rows.path_fields import path_values
from icefeed.schema.infer import merged_struct, observed_struct
from icefeed.schema.own_columns import CHANGE_COLUMN_NAMES
from icefeed.schema.text import Cell
from icefeed.schema.types import Struct, fold_name
from icefeed.storage.files import SourceFile
from icefeed.storage.store import Readable, Stores

SAMPLED_FILES = 50
SAMPLED_RECORDS = 100_000


@dataclass
class Sample:
    """What the start of each of some files has shown."""

    files: list[SourceFile] = field(default_factory=list)
    """The files that could be read."""
    records: list[dict[str, Any]] = field(default_factory=list)
    """The first records of the files that state no types."""
    stated_schema: Struct = field(default_factory=lambda: Struct(()))
    """The merged schemas of the files that do."""
    names: list[set[str]] = field(default_factory=list)
    """For each file, the folded names of its columns."""
    from_paths: Struct = field(default_factory=lambda: Struct(()))
    """The fields that the files' paths give."""
    settings: dict[str, set[Any]] = field(default_factory=lambda: defaultdict(set))
    """Each value that was detected in any of the files, by its key under `source.file`."""
    failures: list[tuple[SourceFile, Exception]] = field(default_factory=list)
    truncating: set[SourceFile] = field(default_factory=set)
    """The files with one of Debezium's truncations, which may be all that they hold."""

    @property
    def records_each(self) -> int:
        """How many records were taken from each file, about."""
        return SAMPLED_RECORDS // max(len(self.files), 1)

    def add(self, file: SourceFile, records: list[dict[str, Any]], findings: Findings) -> None:
        self.files.append(file)
        self.records += records
        if findings.truncated_at:
            self.truncating.add(file)
        if findings.stated_schema:
            names = set(findings.stated_schema.by_name)
        else:
            names = {name for record in records for name in record}
        self.names.append(set(map(fold_name, names)))
        self.stated_schema = merged_struct(self.stated_schema, findings.stated_schema or Struct(()))
        for key, value in findings.settings.items():
            self.settings[key].add(value)


def take_sample(files: Sequence[SourceFile], stores: Stores, plan: ReadPlan) -> Sample:
    """Samples files that are spread evenly over the list. The plan's schema plays no part."""
    chosen = _spread_evenly([file for file in files if file.size])
    sample = Sample()
    paths = []
    has_op_header = False
    for file in chosen:
        try:
            path_values(file.url, plan)  # It raises if the path does not match the pattern.
            read = partial(_sample_file, file, stores, plan, SAMPLED_RECORDS // len(chosen))
            records, member_names, findings = read_isolated(plan.options.format, read)
        except (BrokenFile, FileGone) as error:
            sample.failures.append((file, error))
            continue
        if records or findings.stated_schema:
            for member in member_names:
                values = path_values(file.url, plan, member)
                paths.append({name: value and Cell(value) for name, value in values.items()})
        has_op_header |= findings.detected.get("", {}).get("op") == "Op"
        sample.add(file, records, findings)
    sample.from_paths = observed_struct(paths, plan.policy.names_zone)
    is_in_doubt = plan.options.header is None and sample.settings.get("header") == {True, False}
    if is_in_doubt and plan.options.changes == "dms" and not has_op_header:
        # DMS writes a header in all files or in none, and a row of text may look like one.
        options = replace(plan.options, header=False)
        return take_sample(files, stores, replace(plan, options=options))
    return sample


def _spread_evenly(files: Sequence[SourceFile]) -> list[SourceFile]:
    """Returns at most SAMPLED_FILES of the files, from the first to the last."""
    count = min(len(files), SAMPLED_FILES)
    return [files[index * (len(files) - 1) // max(count - 1, 1)] for index in range(count)]


def _sample_file(
    file: SourceFile, stores: Stores, plan: ReadPlan, most: int
) -> tuple[list[dict[str, Any]], list[str | None], Findings]:
    """Returns a file's first records, the names of the members that were read, and its findings."""
    parser = Parser(plan.options, schema=None, keeps_unknown=True)
    findings = Findings(file=file)
    names: list[str | None] = []

    def all_chunks(stream: Readable) -> Iterator[Chunk]:
        for member in members(stream, plan.options, findings):
            names.append(member.name)
            try:
                yield from parser.chunks(member, (), findings)
            except BrokenFile as error:
                if member.name is None:
                    raise
                raise error_in_member(member.name, error) from error

    with stores(file.url).open(file) as stream:
        chunks = change_rows(all_chunks(stream), plan.options, None, file, findings)
        records = _first_records(chunks, most, findings)
    if plan.options.changes:
        for record in records:
            for name in CHANGE_COLUMN_NAMES:
                record.pop(name)
    return records, names, findings


def _first_records(chunks: Iterator[Chunk], most: int, findings: Findings) -> list[dict[str, Any]]:
    records: list[dict[str, Any]] = []
    for chunk in chunks:
        if findings.stated_schema or len(records) >= most:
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
