"""Parses a file of XML in steps. The parser never sees a DTD, so it has no entity to resolve."""

import re
from collections.abc import Iterator
from typing import Any

from lxml import etree

from icefeed.errors import BrokenFile
from icefeed.formats.bytes.compression import FileMember
from icefeed.formats.bytes.encodings import UTF_8
from icefeed.formats.plan import Findings
from icefeed.formats.xml.encoding import declared_encoding, decoded, usual_name
from icefeed.schema.text import shown

STEP_BYTES = 256 * 1024
MOST_ATTRIBUTES = 10_000
TOO_MANY_ATTRIBUTES = f"an element has over {MOST_ATTRIBUTES:,} attributes; write them as elements"
XML_NAMESPACE = "http://www.w3.org/XML/1998/namespace"

Event = tuple[str, Any, int]
"""Its kind, the element, and the line. A `start-ns` has the prefix and the namespace in place of
an element. A `defaults` opens a document, and has its `Defaults`."""
Defaults = dict[str, dict[str, str]]
"""The values that a DTD gives to attributes that are left out, by element and attribute."""

_PARSING: dict[str, Any] = {
    # With False, lxml swallows the error of an undefined entity.
    "resolve_entities": "internal",
    "load_dtd": False,
    "no_network": True,
    "collect_ids": False,
    "remove_comments": True,
    "remove_pis": True,
    "huge_tree": True,
}
_QUOTED = rb"""(?:"[^"]*"|'[^']*')"""
_SUBSET = rb"""\[(?:<!--.*?-->|<\?.*?\?>|%s|[^\]"'])*+\]\s*""" % _QUOTED
_PROLOG = re.compile(
    rb"""(?:\s|\xef\xbb\xbf|<\?.*?\?>|<!--.*?-->|<!DOCTYPE(?:[^>\["']|%s)*+(?:%s)?>)*+"""
    % (_QUOTED, _SUBSET),
    re.DOTALL,
)
_DECLARATION = re.compile(rb"<\?xml\s[^>]*>")
_NEW_DOCUMENT = re.compile(rb"<(?:\?xml\s|!DOCTYPE\s)")
_LONGEST_MARK = 10
_ATTRIBUTE_LIST = re.compile(
    rb"""<!--.*?-->|<!ENTITY(?:[^>"']|%s)*+>|<!ATTLIST\s+(\S+)((?:[^>"']|%s)*+)>"""
    % (_QUOTED, _QUOTED),
    re.DOTALL,
)
_ATTRIBUTE = re.compile(
    rb"\s(\S+)\s+(?:(?:NOTATION\s+)?\([^)]*\)|\w+)\s+(?:#REQUIRED|#IMPLIED|(?:#FIXED\s+)?(%s))"
    % _QUOTED
)
_ASSIGNMENT = re.compile(rb"""=\s*["']""")


def parsed(text: bytes) -> Any:
    """Returns the element of a text that is known to be well-formed."""
    return etree.fromstring(text, etree.XMLParser(**_PARSING))


def steps(member: FileMember, encoding: str | None, found: Findings) -> Iterator[list[Event]]:
    """Yields the events of about `STEP_BYTES` at a time.

    All is put inside one more element, since a file may have no root, or several.
    """
    blocks = decoded(member.source, encoding, found)
    feeder = _Feeder(usual_name(encoding or UTF_8))
    try:
        rest = b""
        for block in blocks:
            text = rest + block
            position = 0
            # A prolog is read whole, so as much again is kept in sight.
            while len(text) - position >= 2 * STEP_BYTES:
                position = feeder.step(text, position)
                yield feeder.taken()
            rest = text[position:]
        position = 0
        while position < len(rest):
            position = feeder.step(rest, position)
            yield feeder.taken()
        feeder.close()
        yield feeder.taken()
    except etree.XMLSyntaxError as error:
        raise BrokenFile(
            f"it is cut off, or not well-formed XML ({shown(error.msg, 200)}); correct it, or "
            "check source.file.encoding. Entities of a DTD are never resolved"
        ) from error


class _Feeder:
    """Gives the parser all but the prologs, a line at a time."""

    def __init__(self, undeclared: str) -> None:
        """`undeclared` is the encoding of a document that declares none."""
        self._undeclared = undeclared
        self._encoding = undeclared
        """That of the first document, in which all are read."""
        self._parser = etree.XMLPullParser(("start", "end", "start-ns"), encoding=UTF_8, **_PARSING)
        self._parser.feed(b"<file>")
        self._file = next(self._parser.read_events())[1]
        self._events: list[Event] = []
        self._line = 1
        self._is_first = True
        self._is_in_document = False
        self._assignments: int | None = None
        """In the start tag that has not ended yet, if any."""

    def step(self, text: bytes, position: int) -> int:
        """Parses a step's worth of the text, and returns where that ends."""
        end = min(position + STEP_BYTES, len(text))
        while position < end:
            may_begin = not self._is_in_document and _NEW_DOCUMENT.match(text, position)
            if self._is_first or may_begin:
                position = self._pass_prolog(text, position)
            mark = _NEW_DOCUMENT.search(text, position + 1, end + _LONGEST_MARK)
            stop = mark.start() if mark else max(end, position)
            self._feed(text[position:stop])
            position = stop
        return position

    def taken(self) -> list[Event]:
        events = self._events
        self._events = []
        return events

    def close(self) -> None:
        self._parser.feed(b"</file>")
        self._parser.close()
        self._events.append(("end", self._file, self._line))

    def _pass_prolog(self, text: bytes, position: int) -> int:
        prolog = next(_PROLOG.finditer(text, position))[0]
        encoding = declared_encoding(prolog) or self._undeclared
        if self._is_first:
            self._encoding = encoding
        elif _DECLARATION.match(prolog) and encoding != self._encoding:
            raise BrokenFile(
                f"the document in line {self._line} declares another encoding than the first; "
                "upload each by itself"
            )
        self._is_first = False
        self._events.append(("defaults", _defaults(prolog), self._line))
        self._feed(b"\n" * prolog.count(b"\n"))
        return position + len(prolog)

    def _feed(self, text: bytes) -> None:
        """Counts the attributes of a tag that goes on, which the parser would take all at once."""
        last_tag = text.rfind(b"<")
        if last_tag >= 0:
            self._feed_lines(text[:last_tag])
            text = text[last_tag:]
            self._assignments = None if text[1:2] in (b"!", b"?") else 0
        if self._feed_lines(text):
            self._assignments = None
        elif self._assignments is not None:
            self._assignments += len(_ASSIGNMENT.findall(text))
            if self._assignments > 10 * MOST_ATTRIBUTES:  # Some may stand within values.
                raise BrokenFile(TOO_MANY_ATTRIBUTES)

    def _feed_lines(self, text: bytes) -> bool:
        """Returns whether the text has given an event."""
        parser = self._parser
        events = self._events
        before = len(events)
        line = self._line
        # The parser's own count of lines ends at 65,535.
        for one in text.splitlines(keepends=True):
            parser.feed(one)
            events += [(kind, element, line) for kind, element in parser.read_events()]
            line += one.endswith(b"\n")
        self._line = line
        if len(events) == before:
            return False
        kind, element, _ = events[-1]
        if element is self._file:
            raise BrokenFile(f"it is not well-formed XML: line {line} ends what has not begun")
        self._is_in_document = kind != "end" or element.getparent() is not self._file
        return True


def _defaults(prolog: bytes) -> Defaults:
    defaults: Defaults = {}
    for element, attributes in _ATTRIBUTE_LIST.findall(prolog) if b"<!ATTLIST" in prolog else ():
        for name, quoted in _ATTRIBUTE.findall(attributes):
            if quoted and not name.startswith(b"xmlns"):
                value = parsed(b"<a v=%s/>" % quoted).get("v")
                of_element = defaults.setdefault(element.decode(errors="replace"), {})
                of_element.setdefault(name.decode(errors="replace"), value)
    return defaults


def apply_defaults(element: Any, defaults: Defaults) -> int:
    """Gives an element the attributes that it leaves out. Returns about the memory that takes."""
    local = element.tag.rpartition("}")[2]
    given = defaults.get(f"{element.prefix}:{local}" if element.prefix else local, {})
    added = 0
    for name, value in given.items():
        prefix, _, key = name.rpartition(":")
        if namespace := prefix and (element.nsmap | {"xml": XML_NAMESPACE}).get(prefix):
            key = f"{{{namespace}}}{key}"
        if element.get(key) is None:
            try:
                element.set(key, value)
            except ValueError as error:
                raise BrokenFile(
                    f"its DTD names the attribute {shown(name)}; correct it"
                ) from error
            added += len(value) + 250
    return added
