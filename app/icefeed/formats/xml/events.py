"""Parses a file of XML in steps. The parser never sees a DTD, so it has no entity to resolve."""

import re
from collections.abc import Iterator
from typing import Any

from lxml import etree

from icefeed.errors import BrokenFile
from icefeed.formats.bytes.compression import FileMember
from icefeed.formats.bytes.encodings import UTF_8
from icefeed.formats.plan import Findings
from icefeed.formats.xml.encoding import canonical_encoding, declared_encoding, decoded_blocks
from icefeed.schema.causes import quote_content

STEP_BYTES = 256 * 1024
MOST_ATTRIBUTES = 10_000
TOO_MANY_ATTRIBUTES = f"an element has over {MOST_ATTRIBUTES:,} attributes; write them as elements"
XML_NAMESPACE = "http://www.w3.org/XML/1998/namespace"
XSI = "{http://www.w3.org/2001/XMLSchema-instance}"
"""How lxml starts the names of `xsi:type`, `xsi:nil` and their like."""

Event = tuple[str, Any, int]
"""A kind, a subject and a line. The subject of a `start` or an `end` is the element, and that of a
`start-ns` the prefix and the namespace. A `defaults` opens each document, with its `Defaults`."""
Defaults = dict[str, dict[str, str]]
"""The values that a DTD gives to attributes that are left out, by element and attribute."""

_PARSER_OPTIONS: dict[str, Any] = {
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
_LONGEST_NEW_DOCUMENT = 10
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
# About the memory that lxml needs for an attribute, besides its value.
_ATTRIBUTE_OVERHEAD_BYTES = 250


def parse_element(text: bytes) -> Any:
    """Returns the element of a text that is known to be well-formed."""
    return etree.fromstring(text, etree.XMLParser(**_PARSER_OPTIONS))


def event_steps(
    member: FileMember, encoding: str | None, findings: Findings
) -> Iterator[list[Event]]:
    """Yields the events of about `STEP_BYTES` at a time.

    The whole text is put inside one more element, since a file may have no root, or several.
    """
    blocks = decoded_blocks(member.source, encoding, findings)
    feeder = _Feeder(canonical_encoding(encoding or UTF_8))
    try:
        rest = b""
        for block in blocks:
            text = rest + block
            position = 0
            # A prolog must be read whole, so a further step's worth of text is kept in sight.
            while len(text) - position >= 2 * STEP_BYTES:
                position = feeder.step(text, position)
                yield feeder.take_events()
            rest = text[position:]
        position = 0
        while position < len(rest):
            position = feeder.step(rest, position)
            yield feeder.take_events()
        feeder.close()
        yield feeder.take_events()
    except etree.XMLSyntaxError as error:
        raise BrokenFile(
            f"it is cut off, or not well-formed XML ({quote_content(error.msg, 200)}); "
            "correct it, or check source.file.encoding. Entities of a DTD are never resolved"
        ) from error


class _Feeder:
    """Feeds the parser a line at a time, and leaves out each document's prolog, with its DTD."""

    def __init__(self, default_encoding: str) -> None:
        """`default_encoding` is that of a document that declares none."""
        self._default_encoding = default_encoding
        self._encoding = default_encoding
        """The encoding of the first document, in which all of them are read."""
        self._parser = etree.XMLPullParser(
            ("start", "end", "start-ns"), encoding=UTF_8, **_PARSER_OPTIONS
        )
        self._parser.feed(b"<file>")
        self._file_element = next(self._parser.read_events())[1]
        self._events: list[Event] = []
        self._line = 1
        self._is_first = True
        self._is_in_document = False
        self._attributes_in_open_tag: int | None = None
        """About how many attributes an unfinished start tag has so far. None outside one."""

    def step(self, text: bytes, position: int) -> int:
        """Parses a step's worth of the text, and returns where that ends."""
        end = min(position + STEP_BYTES, len(text))
        while position < end:
            may_begin = not self._is_in_document and _NEW_DOCUMENT.match(text, position)
            if self._is_first or may_begin:
                position = self._skip_prolog(text, position)
            next_document = _NEW_DOCUMENT.search(text, position + 1, end + _LONGEST_NEW_DOCUMENT)
            stop = next_document.start() if next_document else max(end, position)
            self._feed(text[position:stop])
            position = stop
        return position

    def take_events(self) -> list[Event]:
        """Returns the events since the last call."""
        events = self._events
        self._events = []
        return events

    def close(self) -> None:
        self._parser.feed(b"</file>")
        self._parser.close()
        self._events.append(("end", self._file_element, self._line))

    def _skip_prolog(self, text: bytes, position: int) -> int:
        """Reads a prolog's encoding and defaults, and returns where it ends."""
        prolog = next(_PROLOG.finditer(text, position))[0]
        encoding = declared_encoding(prolog) or self._default_encoding
        if self._is_first:
            self._encoding = encoding
        elif _DECLARATION.match(prolog) and encoding != self._encoding:
            raise BrokenFile(
                f"the document in line {self._line} declares another encoding than the first; "
                "upload each by itself"
            )
        self._is_first = False
        self._events.append(("defaults", _parse_defaults(prolog), self._line))
        self._feed(b"\n" * prolog.count(b"\n"))  # This keeps the line numbers right.
        return position + len(prolog)

    def _feed(self, text: bytes) -> None:
        """Feeds the parser, and raises if an unfinished tag has far too many attributes.

        They are counted here because the parser would take them all at once, when the tag ends.
        """
        last_tag = text.rfind(b"<")
        if last_tag >= 0:
            self._feed_lines(text[:last_tag])
            text = text[last_tag:]
            self._attributes_in_open_tag = None if text[1:2] in (b"!", b"?") else 0
        has_events = self._feed_lines(text)
        if has_events:
            self._attributes_in_open_tag = None
        elif self._attributes_in_open_tag is not None:
            self._attributes_in_open_tag += len(_ASSIGNMENT.findall(text))
            if self._attributes_in_open_tag > 10 * MOST_ATTRIBUTES:  # Some may stand within values.
                raise BrokenFile(TOO_MANY_ATTRIBUTES)

    def _feed_lines(self, text: bytes) -> bool:
        """Feeds the parser line by line, and returns whether that gave any event."""
        parser = self._parser
        events = self._events
        count_before = len(events)
        line = self._line
        # The parser's own count of lines ends at 65,535.
        for line_text in text.splitlines(keepends=True):
            parser.feed(line_text)
            events += [(kind, element, line) for kind, element in parser.read_events()]
            if line_text.endswith(b"\n"):
                line += 1
        self._line = line
        if len(events) == count_before:
            return False
        kind, element, _ = events[-1]
        if element is self._file_element:
            raise BrokenFile(f"it is not well-formed XML: line {line} ends what has not begun")
        self._is_in_document = kind != "end" or element.getparent() is not self._file_element
        return True


def _parse_defaults(prolog: bytes) -> Defaults:
    """Returns the defaults that the `<!ATTLIST>` declarations of a prolog give."""
    if b"<!ATTLIST" not in prolog:
        return {}
    defaults: Defaults = {}
    for element, attributes in _ATTRIBUTE_LIST.findall(prolog):
        for name, quoted in _ATTRIBUTE.findall(attributes):
            if quoted and not name.startswith(b"xmlns"):
                value = parse_element(b"<a v=%s/>" % quoted).get("v")
                element_defaults = defaults.setdefault(element.decode(errors="replace"), {})
                element_defaults.setdefault(name.decode(errors="replace"), value)
    return defaults


def apply_defaults(element: Any, defaults: Defaults) -> int:
    """Gives an element the attributes that it leaves out. Returns about the bytes added."""
    local = element.tag.rpartition("}")[2]
    given = defaults.get(f"{element.prefix}:{local}" if element.prefix else local, {})
    added = 0
    for name, value in given.items():
        prefix, _, key = name.rpartition(":")
        if prefix:
            namespace = (element.nsmap | {"xml": XML_NAMESPACE}).get(prefix)
            if namespace:
                key = f"{{{namespace}}}{key}"
        if element.get(key) is None:
            try:
                element.set(key, value)
            except ValueError as error:
                raise BrokenFile(
                    f"its DTD names the attribute {quote_content(name)}; correct it"
                ) from error
            added += len(value) + _ATTRIBUTE_OVERHEAD_BYTES
    return added
