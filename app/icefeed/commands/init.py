"""What `icefeed init` finds out about files for which there is no config yet."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import combinations, takewhile
from typing import Any

import chardet

from icefeed.commands.init_text import Draft, config_text, feeds_text
from icefeed.config.folders import literal
from icefeed.config.settings import Settings
from icefeed.config.values import source_path
from icefeed.errors import ConfigError, IcefeedError
from icefeed.extras import require
from icefeed.feed.source import Source
from icefeed.formats import proposals
from icefeed.formats.changes import debezium, dms
from icefeed.formats.csv.header import NULL_WORDS
from icefeed.formats.sample import Sample
from icefeed.logs import counted, log, naming
from icefeed.schema.text import Code, shown
from icefeed.schema.types import DOUBLE, Array, Field, Scalar, Struct
from icefeed.staging.receipts import described
from icefeed.storage.files import SourceFile
from icefeed.storage.store import Stores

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
        raise ConfigError(f"PATH: {error}") from error
    source = source_of(_settings(path, {"format": "csv"}))
    root = source.selection.root.rstrip("/")
    files = sorted(source.selection.files(source.store), key=lambda file: file.url)
    tables = _table_folders(files, root) if source.selection.source == root else {}
    formats = {proposals.sniff_format(some, source.stores) for some in tables.values()}
    with suppress(*[_SeveralTables] * bool(tables)):
        if len(formats) < 2:
            found = _drafted(path, files, source_of)
            if found is None:
                raise IcefeedError(
                    f"{path} holds no record to sample. Check the path and the log above."
                )
            if not (found.changes and tables):
                return config_text(path, found)
    drafts = {}
    for folder, some in tables.items():
        with naming(folder):
            if found := _drafted(literal(f"{root}/{folder}"), some, source_of):
                drafts[folder] = found
    return feeds_text(path, drafts)


def _table_folders(files: Sequence[SourceFile], root: str) -> dict[str, list[SourceFile]]:
    """The files by the folders that may be tables: all at one depth, above any partition."""

    def folders(file: SourceFile) -> list[str]:
        return list(takewhile(_is_a_name, file.url.removeprefix(root).split("/")[1:-1]))

    depth = min(filter(None, map(len, map(folders, files))), default=0)
    tables = defaultdict(list)
    for file in files:
        if below := folders(file)[:depth]:
            tables["/".join(below)].append(file)
    return tables


def _drafted(path: str, files: Sequence[SourceFile], source_of: SourceOf) -> Draft | None:
    """Each setting that the files turn out to need is chosen, and they are sampled again."""
    source = source_of(_settings(path, {"format": "csv"}))
    chosen: dict[str, Any] = {"format": proposals.sniff_format(files, source.stores)}
    chosen |= _needed(chosen["format"], files, source.stores)
    sample = (source := source_of(_settings(path, chosen))).sample(files)
    if chosen["format"] == "csv" and (lines := _as_lines(sample, source, chosen.get("encoding"))):
        sample = (source := source_of(_settings(path, chosen := chosen | lines))).sample(files)
    if changes := _tool_of(sample):
        sample = (source := source_of(_settings(path, chosen, changes))).sample(files)
    elif chosen["format"] == "json" and (key := _records_path(sample)):
        source = source_of(_settings(path, chosen := chosen | {"json.records_path": key}))
        sample = source.sample(files)
    _check_one_table(sample, source.selection.root)
    if (found := source.inferred(sample)) is None:
        return None
    if chosen["format"] == "csv" and any(r.cause.code == Code.CELL_COUNT for r in found.rejects):
        log.warning(
            "Rows differ in length. If short ones only lack cells at the end, set csv.ragged "
            "= allow; if the last is a trailer, set csv.trailer."
        )
    if found.rejects:
        rows = counted(len(found.rejects), "row")
        log.warning("This config rejects %s of the sample: %s.", rows, described(found.rejects[0]))
    found.settings |= {key: value for key, value in chosen.items() if key != "format"}
    found.schema = Struct(
        tuple(_exact(f, [r.get(f.name) for r in sample.records]) for f in found.schema.fields)
    )
    name = source.selection.root.rstrip("/").rpartition("/")[2].partition(".")[0]
    return Draft(name, chosen["format"], changes, found)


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
        if ours - theirs and theirs - ours and 2 * len(ours & theirs) <= len(ours | theirs):
            raise _SeveralTables(
                f"{first} and {second} hold different columns, so they seem to be different "
                "tables. Run `icefeed init` on each."
            )


def _table_folder(file: SourceFile, root: str) -> str:
    """Without those that name a partition or a date."""
    folders = file.url.removeprefix(root).strip("/").split("/")[:-1]
    return "/".join([root.rstrip("/"), *filter(_is_a_name, folders)])


def _is_a_name(folder: str) -> bool:
    return "=" not in folder and not folder[:1].isdigit()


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
        (file.setdefault(section, {}) if section else file)[name] = value
    source = {"file": file, "schema": "infer"} | ({"changes": changes} if changes else {})
    return Settings.model_validate({"source": source, "destination": {"table": "sample"}})
