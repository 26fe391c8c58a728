"""What `icefeed init` finds out about files for which there is no config yet."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import combinations, takewhile
from typing import Any

import chardet

from icefeed.commands.init.arrival import Arrival, arrival_of, is_a_name
from icefeed.commands.init.text import FeedDraft, config_text, feeds_text
from icefeed.config.folders import literal
from icefeed.config.settings import Settings
from icefeed.config.values import source_path
from icefeed.errors import ConfigError, IcefeedError
from icefeed.extras import require
from icefeed.feed.source import Source
from icefeed.formats import proposals
from icefeed.formats.changes import debezium, dms
from icefeed.formats.csv import recognition
from icefeed.formats.csv.exported_values import exported_type
from icefeed.formats.csv.exports import MYSQL
from icefeed.formats.csv.header import NULL_WORDS, UNNAMED
from icefeed.formats.csv.recognition import DIALECT
from icefeed.formats.rows.inference import Inferred
from icefeed.formats.rows.sample import Sample
from icefeed.logs import counted, log, naming
from icefeed.schema.infer import decided_struct, observed_struct
from icefeed.schema.text import Code, shown
from icefeed.schema.types import (
    BINARY,
    DOUBLE,
    STRING,
    Array,
    Field,
    Scalar,
    Struct,
    all_exact,
    as_exact,
)
from icefeed.storage.files import SourceFile
from icefeed.storage.store import Stores
from icefeed.worker.receipts import describe_reject

SourceOf = Callable[[Settings], Source]
_MONEY = re.compile("amount|amt|balance|cost|fee|price|revenue|salary|tax|total", re.IGNORECASE)
_PLACES = re.compile(r"[^a-zA-Z]*?(?:[.,](\d+))?[)-]?")
_LOG_LINE = re.compile(r"\d\d:\d\d:\d\d\S*\s+\S+\s+\S|\b(INFO|WARN|WARNING|ERROR|DEBUG)\W* \S")


class _SeveralTables(IcefeedError):
    """The files are not those of one table."""


def draft(path: str, source_of: SourceOf) -> str:
    """The text of a config."""
    try:
        source_path(path)
    except ValueError as error:
        raise ConfigError.at("PATH", str(error)) from error
    source = source_of(_settings(path, {"format": "csv"}))
    root = source.selection.root.rstrip("/")
    files = sorted(source.selection.files(source.store), key=lambda file: file.url)
    tables = _table_folders(files, root) if source.selection.source == root else {}
    formats = {name: proposals.sniff_format(some, source.stores) for name, some in tables.items()}
    of_text = {name: some for name, some in tables.items() if formats[name] == "csv"}
    exports = _export_settings(of_text, source.stores)
    # Without a header, the columns of any two tables have the same names.
    are_unnamed = len(tables) > 1 and any(one.get("header") is False for one in exports.values())
    if len(set(formats.values())) < 2 and not are_unnamed:
        try:
            found = _drafted(path, files, source_of)
        except _SeveralTables:
            if not tables:
                raise
        else:
            if found is None:
                raise IcefeedError(
                    f"{path} holds no record to sample. Check the path and the log above."
                )
            if not (found.changes and tables):
                return config_text(path, found)
    drafts = {}
    for folder, some in tables.items():
        with naming(folder):
            own_path = literal(f"{root}/{folder}")
            if found := _drafted(own_path, some, source_of, exports.get(folder)):
                drafts[folder] = found
    return feeds_text(path, drafts)


def _export_settings(
    tables: Mapping[str, Sequence[SourceFile]], stores: Stores
) -> dict[str, dict[str, Any]]:
    """For each table, what it needs if a database exported it as text.

    One program is taken to have written them all, since a table without a null or an escape does
    not show its dialect, and one that is all text does not show whether it has a header.
    """
    texts = {name: proposals.first_lines(files, stores) for name, files in tables.items()}
    found = {name: recognition.export_settings(text) for name, text in texts.items()}
    exports = [one for one in found.values() if DIALECT in one]
    if not exports:
        return found
    # What only MySQL writes outweighs what both do.
    usual = next((one for one in exports if one[DIALECT] == MYSQL), exports[0])
    for name, text in texts.items():
        if recognition.fits(text, usual):
            found[name] = dict(usual)
    headers = {
        name: recognition.has_header(texts[name], one)
        for name, one in found.items()
        if DIALECT in one
    }
    shown_by = Counter(header for header in headers.values() if header is not None)
    for name, header in headers.items():
        if header is None and shown_by:
            header = shown_by.most_common()[0][0]
        elif header is None:
            header = recognition.starts_with_plain_names(texts[name])
            log.warning("The first row could be a header or data. Check `header`.")
        found[name]["header"] = header
    return found


def _table_folders(files: Sequence[SourceFile], root: str) -> dict[str, list[SourceFile]]:
    """The files by the folders that may be tables: all at one depth, above any partition."""

    def folders(file: SourceFile) -> list[str]:
        return list(takewhile(is_a_name, file.url.removeprefix(root).split("/")[1:-1]))

    depth = min(filter(None, map(len, map(folders, files))), default=0)
    tables = defaultdict(list)
    for file in files:
        if below := folders(file)[:depth]:
            tables["/".join(below)].append(file)
    return tables


def _drafted(
    path: str,
    files: Sequence[SourceFile],
    source_of: SourceOf,
    export: dict[str, Any] | None = None,
) -> FeedDraft | None:
    """Each setting that the files turn out to need is chosen, and they are sampled again.

    `export` has the settings for a database's export, if other tables have had a say in them.
    """
    source = source_of(_settings(path, {"format": "csv"}))
    chosen: dict[str, Any] = {"format": proposals.sniff_format(files, source.stores)}
    if chosen["format"] == "csv":
        chosen |= _export_settings({"": files}, source.stores)[""] if export is None else export
    has_blobs = chosen.get(DIALECT) == MYSQL and b"\\0" in proposals.first_lines(
        files, source.stores
    )
    if not has_blobs:  # They would pass for text in a code page.
        chosen |= _needed(chosen["format"], files, source.stores)
    sample = (source := source_of(_settings(path, chosen))).sample(files)
    may_be_lines = chosen["format"] == "csv" and DIALECT not in chosen
    if may_be_lines and (lines := _as_lines(sample, source, chosen.get("encoding"))):
        sample = (source := source_of(_settings(path, chosen := chosen | lines))).sample(files)
    if changes := _tool_of(sample):
        sample = (source := source_of(_settings(path, chosen, changes))).sample(files)
    elif chosen["format"] == "json" and (key := _records_path(sample)):
        source = source_of(_settings(path, chosen := chosen | {"json.records_path": key}))
        sample = source.sample(files)
    _check_one_table(sample, source.selection.root)
    if (found := source.inferred(sample)) is None:
        return None
    if has_blobs:
        _make_blobs_binary(found)
    if chosen["format"] == "csv" and any(r.cause.code == Code.CELL_COUNT for r in found.rejects):
        log.warning(
            "Rows differ in length. If short ones only lack cells at the end, set csv.ragged "
            "= allow; if the last is a trailer, set csv.trailer."
        )
    if found.rejects:
        rows = counted(len(found.rejects), "row")
        log.warning(
            "This config rejects %s of the sample: %s.", rows, describe_reject(found.rejects[0])
        )
    found.settings |= {key: value for key, value in chosen.items() if key != "format"}
    fields = []
    for field in found.schema.fields:
        values = [record.get(field.name) for record in sample.records]
        field = _exact(field, values)
        if field.awaited and UNNAMED.fullmatch(field.name):
            field = replace(field, awaited=False)  # It holds the place of the columns after it.
        fields.append(_as_exported(field, values) if chosen["format"] == "csv" else field)
    if chosen["format"] == "xml":
        fields += _outside_the_rows(Struct(tuple(fields)), sample, source)
    found.schema = Struct(tuple(fields))
    in_files = Struct(tuple(one for one in fields if not sample.from_paths.find(one.name)))
    arrival = Arrival() if changes else arrival_of(source, files, in_files)
    name = source.selection.root.rstrip("/").rpartition("/")[2].partition(".")[0]
    return FeedDraft(name, chosen["format"], changes, found, arrival)


def _outside_the_rows(taken: Struct, sample: Sample, source: Source) -> list[Field]:
    """Returns a field for each value around the rows of XML, such as an invoice's number."""
    from icefeed.formats.xml.proposals import named, samples_outside

    records = samples_outside(sample.files, source.stores, source.options)
    fields = all_exact(decided_struct(observed_struct(records))).fields
    return named([_exact(f, [one.get(f.name) for one in records]) for f in fields], taken)


def _make_blobs_binary(found: Inferred) -> None:
    """MySQL writes bytes as they are, so a column that is not text holds bytes."""
    blobs = {one.cause.field for one in found.rejects if one.cause.code == Code.ENCODING}
    found.rejects = [one for one in found.rejects if one.cause.code != Code.ENCODING]
    fields = found.schema.fields
    found.schema = Struct(tuple(Field(f.name, BINARY) if f.name in blobs else f for f in fields))


def _as_exported(field: Field, values: Sequence[Any]) -> Field:
    """Gives a column of Postgres' bytes or arrays its type."""
    if field.type != STRING or field.awaited:
        return field
    type_ = exported_type([value for value in values if value is not None])
    return (
        as_exact(replace(field, type=type_))
        if type_ == BINARY or isinstance(type_, Array)
        else field
    )


def _needed(format_: str, files: Sequence[SourceFile], stores: Stores) -> dict[str, Any]:
    if format_ in ("csv", "json"):
        return _encoding(proposals.not_utf_8(files, stores))
    if format_ in ("xml", "xlsx"):
        require(format_, "PATH")
    if format_ == "xml":
        return {"xml.row_tag": proposals.row_tag(files, stores) or "row"}
    if format_ == "xlsx" and (sheet := proposals.largest_sheet(files, stores)):
        log.warning("Several sheets have cells. This config loads the largest, %s.", shown(sheet))
        return {"xlsx.sheet": sheet}
    return {}


def _tool_of(sample: Sample) -> str | None:
    if any(map(debezium.is_event, sample.names)):
        return "debezium"
    is_named = any(dms.FULL_LOAD.match(file.name) for file in sample.files)
    is_streamed = any(names == {"data", "metadata"} for names in sample.names) and any(
        isinstance(one.get("metadata"), dict) and "record-type" in one["metadata"]
        for one in sample.records
    )
    return "dms" if is_named or is_streamed else None


def _encoding(text: bytes) -> dict[str, str]:
    if not text:
        return {}
    encoding = chardet.detect(text, encoding_era=chardet.EncodingEra.MODERN_WEB)["encoding"]
    if encoding is None or encoding.lower().startswith("utf-8"):
        return {}
    # A word for each letter, since two code pages may differ in few of them.
    words = re.findall(r'[^\s,;|"]+', text.decode(encoding, "replace"))
    examples = {letter: word for word in words for letter in word if not letter.isascii()}
    log.warning(
        "The text is not UTF-8, and looks like %s. Is this right? %s If not, change `encoding`.",
        encoding,
        shown(" ".join(dict.fromkeys(examples.values())), 400),
    )
    return {"encoding": encoding}


def _records_path(sample: Sample) -> str | None:
    keys = {key for record in sample.records for key in record}
    arrays = [value for record in sample.records for value in record.values()]
    are_rows = all(isinstance(a, list) and all(isinstance(i, dict) for i in a) for a in arrays)
    return (
        key
        if len(keys) == 1 and are_rows and any(arrays) and "." not in (key := keys.pop())
        else None
    )


def _check_one_table(sample: Sample, root: str) -> None:
    """Folders whose files share few of their columns are tables of their own."""
    folders: dict[str, set[str]] = defaultdict(set)
    for file, names in zip(sample.files, sample.names, strict=True):
        if names:
            folders[_table_folder(file, root)] |= names
    for (first, ours), (second, theirs) in combinations(folders.items(), 2):
        share_few = ours - theirs and theirs - ours and 2 * len(ours & theirs) <= len(ours | theirs)
        differ_in_width = ours != theirs and all(map(UNNAMED.fullmatch, ours | theirs))
        if share_few or differ_in_width:
            raise _SeveralTables(
                f"{first} and {second} hold different columns, so they seem to be different "
                "tables. Run `icefeed init` on each."
            )


def _table_folder(file: SourceFile, root: str) -> str:
    """Without those that name a partition or a date."""
    folders = file.url.removeprefix(root).strip("/").split("/")[:-1]
    return "/".join([root.rstrip("/"), *filter(is_a_name, folders)])


def _as_lines(sample: Sample, source: Source, encoding: str | None) -> dict[str, Any]:
    """The settings for what is no CSV after all. Commas in its lines do not make a log a table."""
    width = max(map(len, sample.names), default=0)
    # The first line has been taken for a header.
    rows = [list(filter(None, one.values()))[:2] or list(one) for one in sample.records[:1000]]
    if width <= 3 and 2 * sum(any(map(_LOG_LINE.search, row)) for row in rows) > len(rows):
        log.warning("These are the lines of a log. To cut them into fields, add text.pattern.")
        return {"format": "text"}
    if width == 1 and (widths := proposals.widths(sample.files, source.stores, encoding)):
        log.warning("The widths are where the first lines all have spaces. Check them.")
        return {"format": "text", "text.widths": widths}
    return {}


def _exact(field: Field, values: Sequence[Any]) -> Field:
    """Money, by its name or its two places, is a decimal: a double cannot hold 0.10."""
    values = [value for value in values if value is not None]
    match field.type:
        case Struct(members) if all(isinstance(value, dict) for value in values):
            inner = (_exact(m, [value.get(m.name) for value in values]) for m in members)
            return replace(field, type=Struct(tuple(inner)))
        case Array(item) if all(isinstance(value, list) for value in values):
            return replace(field, type=Array(_exact(item, [i for value in values for i in value])))
    if field.type != DOUBLE or not values or not all(isinstance(one, str) for one in values):
        return field
    numbers = [
        _PLACES.fullmatch(value.strip()) for value in values if value.strip() not in NULL_WORDS
    ]
    places = {len(number[1] or "") if number else 99 for number in numbers}
    if places == {2} or (_MONEY.search(field.name) and max(places, default=0) <= 6):
        return replace(field, type=Scalar("decimal", 16 + max(*places, 2), max(*places, 2)))
    return field


def _settings(path: str, chosen: dict[str, Any], changes: str | None = None) -> Settings:
    file: dict[str, Any] = {"path": path}
    for key, value in chosen.items():
        section, _, name = key.rpartition(".")
        (file.setdefault(section, {}) if section else file)[name] = (
            json.dumps(value) if isinstance(value, bool) else value
        )
    source = {"file": file, "schema": "infer"} | ({"changes": changes} if changes else {})
    return Settings.model_validate({"source": source, "destination": {"table": "sample"}})
