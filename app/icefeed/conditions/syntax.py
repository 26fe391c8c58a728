"""A simple condition as it is written, before anything is known of its columns."""

from dataclasses import dataclass
from enum import StrEnum


class NotSimple(Exception):
    """Only Spark can run the condition. The message says why, in words that follow its key."""


@dataclass(frozen=True)
class Name:
    """A column, with any qualifier before it and any members after it."""

    parts: tuple[str, ...]

    def __str__(self) -> str:
        return ".".join(self.parts)


class Kind(StrEnum):
    """The kinds of literal. The last four are named after the word that precedes their text."""

    NULL = "null"
    BOOLEAN = "boolean"
    NUMBER = "number"
    STRING = "string"
    DATE = "date"
    TIMESTAMP = "timestamp"
    TIMESTAMP_LTZ = "timestamp_ltz"
    TIMESTAMP_NTZ = "timestamp_ntz"


@dataclass(frozen=True)
class Literal:
    kind: Kind
    text: str
    """The value, without quotes and escapes. A boolean or null is in lower case."""

    def __str__(self) -> str:
        if self.kind in (Kind.NULL, Kind.BOOLEAN, Kind.NUMBER):
            return self.text
        return repr(self.text) if self.kind == Kind.STRING else f"{self.kind.name} {self.text!r}"


@dataclass(frozen=True)
class Operation:
    """A comparison such as `<=`, or one of AND, OR, NOT, IN, LIKE and IS NULL.

    The operands of LIKE are the text, the pattern and, if there is one, the escape character.
    """

    operator: str
    operands: tuple["Node", ...]

    def __str__(self) -> str:
        return "a condition"


Node = Name | Literal | Operation
