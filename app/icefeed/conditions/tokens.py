"""Reads a condition's names and literals by Spark's rules, and refuses what is not simple.

sqlglot reads many dialects alike, and takes some names for keywords. So its parser is shown only
the operators, with a numbered stand-in for each name or literal.
"""

import re
from collections import deque
from dataclasses import dataclass
from itertools import pairwise

from sqlglot.tokenizer_core import Token

from icefeed.conditions.syntax import Kind, Literal, Name, NotSimple

_KEYWORDS = {"and", "or", "not", "in", "between", "like", "escape", "is", "distinct", "from"}
_SYMBOLS = {"=", "==", "!=", "<>", "<", "<=", ">", ">=", "<=>", "(", ")", ","}
_TYPED_KINDS = (Kind.DATE, Kind.TIMESTAMP, Kind.TIMESTAMP_LTZ, Kind.TIMESTAMP_NTZ)
# Without backticks, Spark may take these for something other than a column.
_NO_NAME = re.compile(
    r"current_(date|time|timestamp|user)|session_user|grouping__id"
    r"|all|any|case|exists|interval|select|some|table|values|with"
)
_WORD = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_IN_BACKTICKS = re.compile(r"`(?:[^`]|``)+`")
_NUMBER = re.compile(r"(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_STRING = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\"""", re.DOTALL)
_SPACE = re.compile(r"(?:[ \t\r\n]|--[^\\\r\n]*+|/\*(?!\+)[^*/]*\*/)*")
_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|[0-9]+|.)", re.DOTALL)
_ESCAPED = {
    "0": "\0",
    "b": "\b",
    "n": "\n",
    "r": "\r",
    "t": "\t",
    "Z": "\x1a",
    "%": "\\%",  # These two keep their backslash, for LIKE.
    "_": "\\_",
    "\\": "\\",
    "'": "'",
    '"': '"',
}


@dataclass(frozen=True)
class _Word:
    """A token as the condition spells it."""

    text: str
    follows_space: bool = True


class Outline:
    """A condition's operators, and the names and literals between them."""

    def __init__(self, text: str, tokens: list[Token]) -> None:
        self.words: list[str] = []
        """The operators in lower case, and the stand-ins."""
        self.operands: dict[str, Name | Literal] = {}
        """What each stand-in stands for."""
        self._rest = deque(_spellings(text, tokens))
        while self._rest:
            word = self._take()
            if word.lower() in _KEYWORDS or word in _SYMBOLS:
                self.words.append(word.lower())
            elif word.lower() == "null" and self._follows_is():
                self.words.append("null")
            else:
                stand_in = f"v{len(self.operands)}"
                self.operands[stand_in] = self._operand(word)
                self.words.append(stand_in)

    @property
    def text(self) -> str:
        """The outline as SQL. What follows ESCAPE is in quotes, since it has to be a string."""
        pairs = pairwise(["", *self.words])
        return " ".join(f"'{word}'" if before == "escape" else word for before, word in pairs)

    def _follows_is(self) -> bool:
        return self.words[-1:] == ["is"] or self.words[-2:] == ["is", "not"]

    @property
    def _next(self) -> _Word:
        return self._rest[0] if self._rest else _Word("")

    def _take(self) -> str:
        return self._rest.popleft().text if self._rest else ""

    def _operand(self, word: str) -> Name | Literal:
        """Reads the name or literal that begins with this word."""
        lower = word.lower()
        if lower == "null":
            return Literal(Kind.NULL, lower)
        if lower in ("true", "false"):
            return Literal(Kind.BOOLEAN, lower)
        if _STRING.fullmatch(word):
            return Literal(Kind.STRING, self._joined_string(word))
        if lower in _TYPED_KINDS and _STRING.fullmatch(self._next.text):
            return Literal(Kind(lower), _unescaped(self._take()))
        if word == "-" and self._expects_operand() and self._next.text[:1] in set(".0123456789"):
            return Literal(Kind.NUMBER, "-" + self._number(self._take()))
        if word[0] in ".0123456789":
            return Literal(Kind.NUMBER, self._number(word))
        return self._name(word)

    def _expects_operand(self) -> bool:
        return not self.words or not (self.words[-1] in self.operands or self.words[-1] == ")")

    def _number(self, word: str) -> str:
        if word == "." and not self._next.follows_space:
            word += self._take()
        touches_a_word = not self._next.follows_space and self._next.text not in _SYMBOLS
        if not _NUMBER.fullmatch(word):
            raise NotSimple(f"has {word!r}")
        if touches_a_word:
            raise NotSimple(f"has {word + self._next.text!r}")
        return word

    def _joined_string(self, first: str) -> str:
        """Reads string literals that follow each other, which Spark joins."""
        text = _unescaped(first)
        while _STRING.fullmatch(self._next.text):
            if not self._next.follows_space:  # Spark 4.1 reads a quote there, and 3.5 nothing.
                raise NotSimple("has a doubled quote")
            text += _unescaped(self._take())
        return text

    def _name(self, first: str) -> Name:
        if _NO_NAME.fullmatch(first.lower()):
            raise NotSimple(f"has {first.upper()}")
        parts = [_identifier(first)]
        while self._next.text == ".":
            self._take()
            parts.append(_identifier(self._take()))
        name = Name(tuple(parts))
        if self._next.text == "(":
            raise NotSimple(f"calls {name}()")
        return name


def _spellings(text: str, tokens: list[Token]) -> list[_Word]:
    """Returns the tokens as the text has them. Only spaces and plain comments may lie between."""
    words = []
    end = 0
    for token in tokens:
        if token.start < end:  # sqlglot makes three tokens of a number with a suffix, such as 1L.
            continue
        _check_is_space(text[end : token.start])
        words.append(_Word(text[token.start : token.end + 1], follows_space=token.start > end))
        end = token.end + 1
    _check_is_space(text[end:])
    return words


def _check_is_space(text: str) -> None:
    if not _SPACE.fullmatch(text):
        raise NotSimple(f"has {text!r}")


def _identifier(word: str) -> str:
    if _IN_BACKTICKS.fullmatch(word):
        return word[1:-1].replace("``", "`")
    if not _WORD.fullmatch(word):
        raise NotSimple(f"has {word!r}")
    return word


def _unescaped(literal: str) -> str:
    """Returns the value of a string literal, if all versions of Spark agree on its escapes."""

    def character(escape: re.Match[str]) -> str:
        code = escape[1]
        if code in _ESCAPED:
            return _ESCAPED[code]
        if code[0] == "u" and len(code) > 1 and not 0xD800 <= int(code[1:], 16) <= 0xDFFF:
            return chr(int(code[1:], 16))
        raise NotSimple(f"has the escape {escape[0]}")

    return _ESCAPE.sub(character, literal[1:-1])
