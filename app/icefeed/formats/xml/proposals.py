"""What `init` proposes for XML: the element that is a row, and fields for the values around it."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, TypeVar

from icefeed.errors import BrokenFile, FileGone
from icefeed.formats.bytes.compression import FileMember, members
from icefeed.formats.plan import Findings, FormatOptions
from icefeed.formats.rows.sample import SAMPLED_FILES
from icefeed.formats.xml import events
from icefeed.formats.xml.names import ABOVE, local_name
from icefeed.formats.xml.reader import XmlReader
from icefeed.formats.xml.rows import RowFinder
from icefeed.schema.types import STRING, Field, Struct, folded
from icefeed.storage.files import SourceFile
from icefeed.storage.store import Stores

_SAMPLED_STEPS = 32
_T = TypeVar("_T")
_Path = tuple[str, ...]


def likely_row_tag(member: FileMember) -> str | None:
    """Returns the outermost element that repeats near the start.

    If none does, it is the root if that has values of its own, and else the first element that
    has only fields. It is a path where the name alone would pick other elements too.
    """
    counts = Counter[_Path]()
    with_fields: list[_Path] = []
    for kind, element, _ in next(events.steps(member, None, Findings()), []):
        if kind == "start":
            path = _path(element)
            counts[path] += bool(len(element) or element.attrib)
            is_leaf = [not len(child) and bool(child.text) for child in element]
            if any(is_leaf) if len(path) == 1 else len(element) and not any(map(len, element)):
                with_fields.append(path)
    repeated = [path for path, count in counts.items() if count > 1]
    repeated.sort(key=lambda path: (len(path), -counts[path]))
    if (row := next(iter(repeated + with_fields), None)) is None:
        return None
    # What lies inside a row is never taken for another.
    others = [path for path in counts if path[: len(row)] != row]
    for length in range(1, len(row) + 1):
        if not any(path[-length:] == row[-length:] for path in others):
            return "/".join(row[-length:])
    return "/" + "/".join(row)


def samples_outside(
    files: Sequence[SourceFile], stores: Stores, options: FormatOptions
) -> list[dict[str, Any]]:
    """Returns the values outside the rows of the first files, each under its `from`."""
    paths: dict[str, None] = {}
    for some in _of_each(partial(_paths_outside, options), files, stores, options):
        paths |= dict.fromkeys(some)
    while paths:
        read = list(_of_each(partial(_values_outside, options, [*paths]), files, stores, options))
        if not (unfit := {path for _, some in read for path in some}):
            return [record for records, _ in read for record in records]
        paths = {path: None for path in paths if path not in unfit}
    return []


def _of_each(
    answer: Callable[[FileMember], _T],
    files: Sequence[SourceFile],
    stores: Stores,
    options: FormatOptions,
) -> Iterator[_T]:
    size = 0
    for file in files:
        if size >= _SAMPLED_STEPS * events.STEP_BYTES:
            return
        size += file.size
        try:
            with stores(file.url).open(file) as stream:
                some = islice(members(stream, options.format, options.exclude), SAMPLED_FILES)
                yield from map(answer, some)
        except (BrokenFile, FileGone):
            continue  # Sampling says so.


def _paths_outside(options: FormatOptions, member: FileMember) -> list[str]:
    """Returns the `from` of each value outside the rows, in the first megabytes."""
    finder = RowFinder(options.row_tag or "", (), None)
    steps = events.steps(member, options.encoding, Findings())
    for _ in finder.rows(islice(steps, _SAMPLED_STEPS)):
        pass
    finder.stop()
    return [path for path in finder.not_loaded if path.startswith(ABOVE)]


def _values_outside(
    options: FormatOptions, paths: Sequence[str], member: FileMember
) -> tuple[list[dict[str, Any]], set[str]]:
    """Returns what these paths give to the rows of the first megabytes, without repeats.

    Also returns those paths that no field could take, as they would have rows rejected.
    """
    schema = Struct(tuple(Field(path, STRING, sources=(path,)) for path in paths))
    seen: list[dict[str, Any]] = []
    unfit = set()
    for chunk in XmlReader(options, schema).chunks(member, (), Findings(), _SAMPLED_STEPS):
        unfit |= {one.cause.field for one in chunk.refused if one.cause.field}
        for row in map(chunk.values, range(chunk.length)):
            values = {path: _plain(row[path]) for path in paths if path in row}
            if seen[-1:] != [values]:
                seen.append(values)
    return seen, unfit


def named(fields: Sequence[Field], taken: Struct) -> list[Field]:
    """Gives fields that are named by their path the shortest end of it that no other has."""
    used = {folded(field.name) for field in taken.fields}
    ends = Counter(folded(_names(field.name)[0]) for field in fields)
    result = []
    for field in fields:
        short, *longer = _names(field.name)
        names = [*longer, short] if ends[folded(short)] > 1 else [short, *longer]
        names += (f"file_{names[-1]}{number or ''}" for number in range(len(used) + 1))
        name = next(one for one in names if folded(one) not in used)
        used.add(folded(name))
        result.append(replace(field, name=name, sources=(field.name,)))
    return result


def _names(path: str) -> list[str]:
    """Returns `day` and `head_day` for `$.head.day`."""
    steps = [re.sub(r"\W", "_", step.rpartition(":")[2]) for step in path.split(".")[1:]]
    return ["_".join(steps[-length:]) for length in range(1, len(steps) + 1)]


def _plain(value: Any) -> Any:
    """Returns an element's own text. Its attributes have paths of their own."""
    if isinstance(value, list):
        return list(map(_plain, value))
    return getattr(value, "text", value)


def _path(element: Any) -> _Path:
    around = [element, *element.iterancestors()][:-1]
    return tuple(local_name(one.tag) for one in reversed(around))
