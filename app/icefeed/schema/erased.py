"""Recognises the values that `icefeed erase` has removed, by their salted hashes alone."""

import hashlib
import html
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from urllib.parse import unquote_plus

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from icefeed.schema.causes import mask_content, quoted_content
from icefeed.schema.types import STRING, Field

HASH_DIGITS = 32
FRACTION_ZEROS = r"(\.\d*[1-9])0+$|\.0*$"
"""The zeros that a number loses before it is hashed, so that 42 is still found as 42.00."""
BLANKED = "[erased]"

_SHORTEST_DISTINCTIVE_WORD = 5
_SHORTEST_DISTINCTIVE_NUMBER = 9
# `a@b.org` is no word of `j.a@b.org` or `a@b.org.uk`, and `42` is none of `420` or `42.5`.
_WORD_START = re.compile(r"(?<!\w)(?<!\w[.@+-])(?=\S)")
_WORD_END = re.compile(r"(?<=\S)(?!\w|[.@+-]\w)")
_CELL_BORDER = re.compile(r'[,;|\t\r\n<>\[\]{}]|"\s*:?')
_BACKSLASH_ESCAPES = re.compile(r'(?:\\u[0-9a-fA-F]{4}|\\["\\/bfnrt])+')


@dataclass(frozen=True)
class ErasedValues:
    """Some values of one column."""

    path: tuple[Field, ...]
    """The column, after any structs that it lies in."""
    salt: str
    hashes: frozenset[str]
    word_hashes: frozenset[str]
    """The hashes of the values in lower case, by which they are found inside a text."""
    word_lengths: frozenset[int]

    @classmethod
    def of(cls, path: tuple[Field, ...], salt: str, texts: Iterable[str]) -> "ErasedValues":
        """Hashes values, which must be spelled as `as_texts` spells them."""
        texts = list(texts)
        words = [text.strip().lower() for text in texts]
        return cls(
            path,
            salt,
            frozenset(salted_hash(salt, text) for text in texts),
            frozenset(salted_hash(salt, word) for word in words),
            frozenset(map(len, words)),
        )

    @property
    def column(self) -> str:
        """The column's dotted name."""
        return ".".join(field.name for field in self.path)

    def has(self, text: str) -> bool:
        return salted_hash(self.salt, text) in self.hashes

    def are_rescued_in(self, rescued: str) -> bool:
        """Whether a row's `_rescued_data` has one of the values in the place of their column."""
        try:
            value = json.loads(rescued, parse_int=str, parse_float=str)
        except json.JSONDecodeError:  # A file or another writer may fill the column too.
            return False
        for field in self.path:
            value = value.get(field.name) if isinstance(value, dict) else None
        if not isinstance(value, str):
            return False
        is_text = self.path[-1].type == STRING
        return self.has(value if is_text else re.sub(FRACTION_ZEROS, r"\1", value))

    def words_in(self, text: str) -> set[str]:
        """Returns the values that stand in the text as whole words, in any case, even escaped."""
        spellings = {spelling.lower() for spelling in _unescaped(text)}
        return {word for spelling in spellings for word in self._words(spelling)}

    def are_named_in(self, text: str) -> bool:
        """Whether the text has one of the values, and one that cannot well mean anything else."""
        return any(map(_is_distinctive, self.words_in(text)))

    def fill_a_cell_of(self, text: str) -> bool:
        """Whether one of the values, in any case, is all of the text or of one of its cells."""
        return not self.words_in(text).isdisjoint(_cells(text))

    def blank(self, message: str) -> str:
        """Returns a message without the values. One that has none of them stays as it is."""
        masked = mask_content(message)
        if self.are_named_in(masked):
            return BLANKED
        # The other values that the message quotes are of the same record.
        return masked if any(map(self.words_in, quoted_content(message))) else message

    def _words(self, text: str) -> Iterator[str]:
        ends = {match.start() for match in _WORD_END.finditer(text)}
        for match in _WORD_START.finditer(text):
            for length in self.word_lengths:
                if match.start() + length in ends:
                    word = text[match.start() : match.start() + length]
                    if salted_hash(self.salt, word) in self.word_hashes:
                        yield word


def salted_hash(salt: str, text: str) -> str:
    """Returns a value's hash. `engines/spark/erasing.py` computes the same in SQL."""
    return hashlib.sha256((salt + text).encode(errors="replace")).hexdigest()[:HASH_DIGITS]


def as_texts(values: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Returns the values as the texts that are hashed, which a change of type leaves alike."""
    texts = values.cast(pa.string())
    if pa.types.is_decimal(values.type) or pa.types.is_floating(values.type):
        return pc.replace_substring_regex(texts, FRACTION_ZEROS, r"\1")
    return texts


def have_hashes(
    values: pa.Array | pa.ChunkedArray, salt: str, hashes: frozenset[str]
) -> NDArray[np.bool_]:
    """Returns for each value whether it has one of the hashes. Null has none."""
    texts = as_texts(values)
    distinct = texts.drop_null().unique().to_pylist()
    found = [text for text in distinct if salted_hash(salt, text) in hashes]
    return np.array(pc.is_in(texts, pa.array(found, pa.string())), bool)


def values_at(rows: pa.RecordBatch | pa.Table, path: Iterable[Field]) -> pa.Array | pa.ChunkedArray:
    """Returns a column of the rows, or a member of one."""
    column, *members = path
    values = rows[column.name]
    for member in members:
        values = pc.struct_field(values, values.type.get_field_index(member.name))
    return values


def _is_distinctive(word: str) -> bool:
    """Whether a word tells whom it is about. `42` may be anyone's quantity, and `DE` a unit."""
    has_letter = any(map(str.isalpha, word))
    return len(word) >= (_SHORTEST_DISTINCTIVE_WORD if has_letter else _SHORTEST_DISTINCTIVE_NUMBER)


def _cells(text: str) -> Iterator[str]:
    """Yields the text, and what stands between the marks of CSV, JSON or XML, in lower case."""
    return (cell.strip().lower() for cell in (text, *_CELL_BORDER.split(text)))


def _unescaped(text: str) -> list[str]:
    """Returns the text, and what it would mean in JSON, JSON within JSON, CSV, XML or a URL."""

    def from_json(escaped: str) -> str:
        return _BACKSLASH_ESCAPES.sub(lambda match: json.loads(f'"{match[0]}"'), escaped)

    once = from_json(text)
    return [
        text,
        once,
        from_json(once),
        text.replace('""', '"').replace("\\'", "'"),
        html.unescape(text),
        unquote_plus(text),
    ]
