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
from icefeed.formats.xml.names import FROM_ROOT, local_name
from icefeed.formats.xml.reader import XmlReader
from icefeed.formats.xml.rows import RowFinder
from icefeed.schema.types import STRING, Field, Struct, fold_name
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
    first_step = next(events.event_steps(member, encoding=None, findings=Findings()), [])
    for kind, element, _ in first_step:
        if kind == "start":
            path = _path_from_root(element)
            # A path of mere values is listed too, since it may rule out a short row tag below.
            counts[path] += 1 if len(element) or element.attrib else 0
            if _could_be_only_row(element, is_root=len(path) == 1):
                with_fields.append(path)
    repeated = [path for path, count in counts.items() if count > 1]
    repeated.sort(key=lambda path: (len(path), -counts[path]))
    candidates = repeated or with_fields
    if not candidates:
        return None
    row = candidates[0]
    # What lies inside a row is never taken for another.
    others = [path for path in counts if path[: len(row)] != row]
    for length in range(1, len(row) + 1):
        if not any(path[-length:] == row[-length:] for path in others):
            return "/".join(row[-length:])
    return "/" + "/".join(row)


def _could_be_only_row(element: Any, is_root: bool) -> bool:
    """Whether a root has some child that is a value, or another element has only such children."""
    if is_root:
        return any(not len(child) and child.text for child in element)
    return len(element) > 0 and not any(len(child) for child in element)


def sample_outside_values(
    files: Sequence[SourceFile], stores: Stores, options: FormatOptions
) -> list[dict[str, Any]]:
    """Returns the values outside the rows of the first files, each under its `from`."""
    paths: dict[str, None] = {}
    find_paths = partial(_paths_outside, options)
    for member_paths in _read_each_member(find_paths, files, stores, options):
        paths |= dict.fromkeys(member_paths)
    # A path that has rows rejected hides the values of the others, so read again without it.
    while paths:
        read_values = partial(_values_outside, options, list(paths))
        results = list(_read_each_member(read_values, files, stores, options))
        unfit = {path for _, unfit_paths in results for path in unfit_paths}
        if not unfit:
            return [record for records, _ in results for record in records]
        paths = {path: None for path in paths if path not in unfit}
    return []


def _read_each_member(
    read: Callable[[FileMember], _T],
    files: Sequence[SourceFile],
    stores: Stores,
    options: FormatOptions,
) -> Iterator[_T]:
    """Yields what `read` returns for each member of the first files, up to about 8 MB of them."""
    size = 0
    for file in files:
        if size >= _SAMPLED_STEPS * events.STEP_BYTES:
            return
        size += file.size
        try:
            with stores(file.url).open(file) as stream:
                file_members = members(stream, options, Findings(file=file))
                yield from map(read, islice(file_members, SAMPLED_FILES))
        except (BrokenFile, FileGone):
            continue  # Taking the sample reports this.


def _paths_outside(options: FormatOptions, member: FileMember) -> list[str]:
    """Returns the `from` of each value outside the rows, in the first megabytes."""
    finder = RowFinder(options.row_tag or "", sources=(), waiting=None)
    steps = events.event_steps(member, options.encoding, Findings())
    for _ in finder.rows(islice(steps, _SAMPLED_STEPS)):
        pass
    finder.surroundings.end_all()
    return [path for path in finder.surroundings.not_loaded if path.startswith(FROM_ROOT)]


def _values_outside(
    options: FormatOptions, paths: Sequence[str], member: FileMember
) -> tuple[list[dict[str, Any]], set[str]]:
    """Returns what these paths give to the rows of the first megabytes, without repeats.

    Also returns those paths that no field could take, as they would have rows rejected.
    """
    schema = Struct(tuple(Field(path, STRING, sources=(path,)) for path in paths))
    records: list[dict[str, Any]] = []
    unfit = set()
    reader = XmlReader(options, schema)
    for chunk in reader.chunks(
        member, from_path=(), findings=Findings(), most_steps=_SAMPLED_STEPS
    ):
        unfit |= {reject.cause.field for reject in chunk.refused if reject.cause.field}
        for row in map(chunk.values, range(chunk.length)):
            values = {path: _own_text(row[path]) for path in paths if path in row}
            if not records or records[-1] != values:
                records.append(values)
    return records, unfit


def with_short_names(fields: Sequence[Field], taken: Struct) -> list[Field]:
    """Renames fields from their paths to the shortest end of each that is free.

    The path becomes the field's `from`. `taken` holds the fields whose names are in use.
    """
    used = {fold_name(field.name) for field in taken.fields}
    last_steps = Counter(fold_name(_candidate_names(field.name)[0]) for field in fields)
    result = []
    for field in fields:
        short, *longer = _candidate_names(field.name)
        names = [*longer, short] if last_steps[fold_name(short)] > 1 else [short, *longer]
        names += (f"file_{names[-1]}{number or ''}" for number in range(len(used) + 1))
        name = next(name for name in names if fold_name(name) not in used)
        used.add(fold_name(name))
        result.append(replace(field, name=name, sources=(field.name,)))
    return result


def _candidate_names(path: str) -> list[str]:
    """Returns `day` and `head_day` for `$.head.day`."""
    steps = [re.sub(r"\W", "_", step.rpartition(":")[2]) for step in path.split(".")[1:]]
    return ["_".join(steps[-length:]) for length in range(1, len(steps) + 1)]


def _own_text(value: Any) -> Any:
    """Returns an element's own text. Its attributes have paths of their own."""
    if isinstance(value, list):
        return list(map(_own_text, value))
    return getattr(value, "text", value)


def _path_from_root(element: Any) -> _Path:
    steps = [element, *element.iterancestors()][:-1]  # The last is our own, around the whole file.
    return tuple(local_name(step.tag) for step in reversed(steps))
