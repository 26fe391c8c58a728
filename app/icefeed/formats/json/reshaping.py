"""Lets the fast parser read what Arrow has no word for: a dotted `from`, a map, a `json` field.

It gives the careful path's answer or none.
"""

import json
import re
import secrets
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from icefeed.formats.json.fast import FastParser
from icefeed.schema.json_text import CHECKED_JSON, json_text, outside_strings, parse_json
from icefeed.schema.text import BadRow
from icefeed.schema.types import BIGINT, BINARY, Field, Map, Scalar, Struct, folded

_DEEPEST = 8
_MARK = 10**17 + secrets.randbelow(10**17)
"""Stands for a value that was cut out, so that Arrow tells in which row and place it was."""
_TEXT_MAP = pa.map_(pa.string(), pa.string())


def _container(depth: int) -> bytes:
    """Only its extent: whether it is valid is asked later."""
    inner = b"|" + _container(depth - 1) if depth > 1 else b""
    return rb'[{\[](?:[^"{}\[\]\n]++|"[^"\\\n]*+(?:\\.[^"\\\n]*+)*+"%s)*+[}\]]' % inner


def fast_parser(schema: Struct, keeps_unknown: bool) -> "FastParser | ReshapingParser":
    is_needed = any(_is_cut(field) or len(_path(field)) > 1 for field in schema.fed)
    if is_needed and not schema.reads_defaults and (wire := _unfolded(schema.fed)):
        return ReshapingParser(schema, wire, keeps_unknown)
    return FastParser(schema)


class ReshapingParser:
    """A path's value gets a column that has the whole path for its name."""

    def __init__(self, schema: Struct, wire: Struct, keeps_unknown: bool) -> None:
        self._parser = FastParser(wire)
        self._keeps_unknown = keeps_unknown
        self._heads = {path[0] for path in map(_path, schema.fed) if len(path) > 1}
        self._below = [_path(field) for field in schema.fed if len(_path(field)) > 1]
        self._cut = {".".join(_path(field)): field for field in schema.fed if _is_cut(field)}
        self._patterns = {
            name: re.compile(rb'"%s": ?(%s)' % (re.escape(_key(name)), _container(_DEEPEST)))
            for name in self._cut
        }

    @property
    def is_usable(self) -> bool:
        return self._parser.is_usable

    def parse(self, text: memoryview, lines: int) -> pa.RecordBatch | None:
        values = {}
        for name, pattern in self._patterns.items():
            parts = pattern.split(text)
            values[name] = parts[1::2]
            text = memoryview((b'"%s":%d' % (_key(name), _MARK)).join(parts[::2]))
        if (batch := self._parser.parse(text, lines)) is None:
            return None
        columns = dict(zip(batch.schema.names, batch.columns, strict=True))
        try:
            if any("." in name for name in columns):
                raise _InDoubt
            for head in sorted(self._heads):
                self._lift(columns, head)
            for name, field in self._cut.items():
                columns[name] = _put_back(columns[name], values[name], field)
        except (_InDoubt, KeyError):  # A key is spelled otherwise.
            return None
        return pa.record_batch(columns)

    def _lift(self, columns: dict[str, pa.Array], head: str) -> None:
        """What no path leads to stays, as a field outside the schema."""
        has_rest: list[Any] = []
        is_bare: list[Any] = []

        def lift(column: pa.Array, above: tuple[str, ...]) -> Any:
            """Returns the rows in which some path has led to a value."""
            members = dict(zip(column.type.names, column.flatten(), strict=True))
            is_used = np.zeros(len(column), bool)
            for key in {p[len(above)] for p in self._below if p[: len(above)] == above}:
                member, path = members.pop(key), (*above, key)
                if path in self._below:
                    columns[".".join(path)] = member
                    is_used |= _valid(member)
                else:
                    is_used |= lift(member, path)
            if any("." in key for key in members):
                raise _InDoubt
            has_rest.extend(map(_valid, members.values()))
            # A column cannot tell {} from {"key": null}, of which only one is a field too many.
            is_bare.append(_valid(column) & ~is_used)
            return is_used

        lift(whole := columns.pop(head), (head,))
        if has_rest:
            if self._keeps_unknown and (_valid(whole) & ~np.any(has_rest, axis=0)).any():
                raise _InDoubt
            columns[head] = whole
        elif np.any(is_bare):
            raise _InDoubt


class _InDoubt(Exception):
    pass


def _path(field: Field) -> tuple[str, ...]:
    return tuple(field.spellings[0].split(".")) if field.sources else (field.name,)


def _key(name: str) -> bytes:
    return json.dumps(name.rpartition(".")[2], ensure_ascii=False)[1:-1].encode()


def _is_cut(field: Field) -> bool:
    if len(field.spellings) > 1 or field.lowercase_keys or field.null_values:
        return False
    if not isinstance(field.type, Map):
        return field.as_json
    value = field.type.value
    return isinstance(value.type, Scalar) and value.type != BINARY and not value.as_json


def _unfolded(fields: tuple[Field, ...]) -> Struct | None:
    """As the file has them. None if a path starts at another field, or is one of several."""
    direct: list[Field] = []
    groups: dict[str, list[Field]] = {}
    for field in fields:
        head, *rest = _path(field)
        own = Field(field.name, BIGINT) if _is_cut(field) else field
        if any("." in source for source in field.sources) and len(field.sources) > 1:
            return None
        if rest:
            source = ".".join(rest)
            inner = replace(own, name=source, sources=(source,) if rest[1:] else ())
            groups.setdefault(head, []).append(inner)
        else:
            direct.append(own)
    for head, members in groups.items():
        if (inner_type := _unfolded(tuple(members))) is None:
            return None
        direct.append(Field(head, inner_type))
    names = [name for field in direct for name in set(map(folded, field.spellings))]
    return Struct(tuple(direct)) if len(set(names)) == len(names) else None


def _valid(column: pa.Array) -> Any:
    return column.is_valid().to_numpy(zero_copy_only=False)


def _put_back(marks: pa.Array, texts: list[bytes], field: Field) -> pa.Array:
    found = marks.drop_null().to_numpy()
    if len(found) != len(texts) or (found != _MARK).any():
        raise _InDoubt
    objects: list[Any] = []
    text = b"[%s]" % b"\n,".join(texts)
    try:
        json.loads(
            text.decode(),
            object_hook=objects.append,
            parse_int=str,
            parse_float=str,
            parse_constant=int,  # It refuses them.
        )
        data, is_outside = outside_strings(text)
        if np.count_nonzero((data == ord(":")) & is_outside) != sum(map(len, objects)):
            raise _InDoubt  # A key is there twice.
        if field.as_json:
            values = pa.StructArray.from_arrays([_compact(text, is_outside)], type=CHECKED_JSON)
        elif (
            np.count_nonzero((data | 0x20 == ord("{")) & is_outside) - 1
            == len(objects)
            == len(texts)
        ):
            values = pa.array(objects, _TEXT_MAP)
        else:
            raise _InDoubt
    except (ValueError, TypeError, BadRow) as error:
        raise _InDoubt from error
    is_there = _valid(marks)
    return values.take(pa.array(np.cumsum(is_there) - 1, mask=~is_there))


def _compact(array: bytes, is_outside: Any) -> pa.Array:
    """The items of a valid array, each as `json_text` writes it."""
    data = np.frombuffer(array, np.uint8)
    is_space = is_outside & (data <= ord(" ")) & (data != ord("\n"))
    texts = data[~is_space].tobytes()[1:-1].decode().split("\n,") if len(array) > 2 else []
    if b"\\" in array:
        texts = [json_text(parse_json(text)) if "\\" in text else text for text in texts]
    return pa.array(texts, pa.string())
