"""XML, one element at a time. The parser never sees a DTD, so it has no entity to resolve."""

import codecs
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from itertools import chain
from typing import Any

from lxml import etree

from icefeed.errors import BrokenFile
from icefeed.formats import streams
from icefeed.formats.compression import Member
from icefeed.formats.encodings import utf_8_blocks
from icefeed.formats.plan import Chunk, Detected, Findings, FormatOptions, Record, Reject
from icefeed.schema.json_text import DEEPEST, TOO_DEEP
from icefeed.schema.text import BadRow, Code, Content, Element, shown
from icefeed.schema.types import Struct, folded

_ENCODING = re.compile(rb"""\s*<\?xml[^>]*encoding\s*=\s*["']([\w.-]+)""")
_PROLOG = re.compile(
    rb"""(?:\s|<\?.*?\?>|<!--.*?-->|<!DOCTYPE(?:[^>\["']|"[^"]*"|'[^']*')*+(?:\[.*?\]\s*)?>)*+""",
    re.DOTALL,
)
_SCHEMA_INSTANCE = "{http://www.w3.org/2001/XMLSchema-instance}"
_INDENTATION = re.compile(r"\A\s*\n\s*|\s*\n\s*\Z")
_STEP_BYTES = 256 * 1024
_MOST_ELEMENTS = 500_000
_PARSING: dict[str, Any] = {
    **dict.fromkeys(("resolve_entities", "load_dtd"), False),
    **dict.fromkeys(("remove_comments", "remove_pis", "no_network", "huge_tree"), True),
}


class XmlReader:
    def __init__(self, options: FormatOptions, schema: Struct | None = None) -> None:
        self._encoding = options.encoding
        self._tag = folded((options.row_tag or "").rpartition(":")[2])

    def chunks(
        self, member: Member, from_path: Collection[str], found: Findings
    ) -> Iterator[Chunk]:
        row, elements, size, has_rows = None, 0, 0, False
        others: dict[str, None] = {}
        for events in _events(member, self._encoding, found):
            rows = []
            for kind, element, line in events:
                if row is None and kind == "start":
                    row = element if folded(_name(element.tag)) == self._tag else None
                    first_line, elements, size = line, 0, 0
                elif element is row:
                    text = etree.tostring(row, encoding="utf-8", with_tail=False)
                    rows.append((Record(first_line, text), row))
                    row = None
                elif row is None:
                    has_content = (element.text or "").strip() or (
                        element.attrib and _depth(element) > 1
                    )
                    others |= {_name(element.tag): None} if has_content and len(others) < 10 else {}
                elements += kind == "start"
            yield _chunk(rows)
            has_rows |= bool(rows)
            if (
                elements > _MOST_ELEMENTS
                or (size := size + _STEP_BYTES) > streams.LONGEST_RECORD_BYTES
            ):
                raise BrokenFile(
                    f"a row has over {_MOST_ELEMENTS:,} elements or 64 MB; set "
                    "source.file.xml.row_tag to an element inside it"
                )
            if events:
                _forget_before(events[-1][1] if row is None else row)
        if others and not has_rows:
            raise BrokenFile(
                f"it has no element {self._tag}, but {shown(', '.join(others), 200)}; check "
                "source.file.xml.row_tag"
            )

    def again(
        self, records: list[Record], detected: Detected, from_path: Collection[str], found: Findings
    ) -> Chunk:
        parser = etree.XMLParser(**_PARSING)
        return _chunk([(record, etree.fromstring(record.text, parser)) for record in records])


def likely_row_tag(member: Member) -> str | None:
    """The outermost element that repeats near the start; else the first that has only fields."""
    counts, parents = Counter[tuple[int, str]](), []
    for kind, element, _ in next(_events(member, None, Findings()), []):
        if kind == "start" and (depth := _depth(element)):
            counts[depth, _name(element.tag)] += bool(len(element) or element.attrib)
            parents += [element] * (len(element) > 0 and not any(map(len, element)))
    repeated = sorted(
        (key for key in counts if counts[key] > 1), key=lambda key: (key[0], -counts[key])
    )
    return next(
        chain((tag for _, tag in repeated), (_name(one.tag) for one in parents if _depth(one))),
        None,
    )


def _events(
    member: Member, encoding: str | None, found: Findings
) -> Iterator[list[tuple[str, Any, int]]]:
    """All is put inside one more element, since a file may have no root of its own."""
    if declared := _ENCODING.match(member.source.start):
        try:
            name = codecs.lookup(declared[1].decode()).name
            b"\0\0\0\0".decode(name)
        except LookupError as error:
            raise BrokenFile(f"its encoding {shown(declared[1].decode())} is not known") from error
        # What could be read here is not UTF-16, whatever it says.
        encoding = encoding or (None if name.startswith("utf") else name)
    head, blocks = streams.with_head(utf_8_blocks(member.source, encoding, found), _STEP_BYTES)
    prolog = next(_PROLOG.finditer(head))[0]
    parser = etree.XMLPullParser(("start", "end"), encoding="utf-8", **_PARSING)
    line = 1 + prolog.count(b"\n")
    try:
        parser.feed(b"<file>" + b"\n" * (line - 1))
        for block in chain(streams.after(blocks, len(prolog)), [b"</file>"]):
            for start in range(0, len(block), _STEP_BYTES):
                events = []
                # The parser's own count of lines ends at 65,535.
                for text in block[start : start + _STEP_BYTES].splitlines(keepends=True):
                    parser.feed(text)
                    events += [(kind, one, line) for kind, one in parser.read_events()]
                    line += text.endswith(b"\n")
                yield events
        parser.close()
    except etree.XMLSyntaxError as error:
        raise BrokenFile(
            f"it is cut off, or not well-formed XML ({shown(error.msg, 200)}); correct it, or "
            "check source.file.encoding. Entities of a DTD are never resolved"
        ) from error


def _chunk(rows: list[tuple[Record, Any]]) -> Chunk:
    records, values, refused = [], [], []
    for record, element in rows:
        try:
            values.append(Element.of(_value(element, 0)) or {})
            records.append(record)
        except BadRow as cause:
            refused.append(Reject(record, cause))
    return Chunk.of_rows(values, records.__getitem__, refused)


def _value(element: Any, depth: int) -> Element | Content | None:
    if depth > DEEPEST:
        raise BadRow(None, TOO_DEEP.replace("JSON", "XML"), Code.TOO_LARGE)
    if not (len(element) or element.attrib):
        return _content(element.text)
    members: dict[str, list[Any]] = defaultdict(list)
    for name, text in element.attrib.items():
        if not name.startswith(_SCHEMA_INSTANCE):
            members[_name(name)].append(Content(text) or None)
    for child in element:
        members[_name(child.tag)].append(_value(child, depth + 1))
    has_text = any(text and text.strip() for text in (element.text, *(c.tail for c in element)))
    own = _content("".join(element.itertext())) if has_text else None
    if not members:
        return own
    if own is not None:
        members[Element.KEY].append(own)
    value = Element({name: some[0] if len(some) == 1 else some for name, some in members.items()})
    value.text, value.is_leaf = own, not len(element)
    return value


def _content(text: str | None) -> Content | None:
    return Content(_INDENTATION.sub("", text) if "\n" in text else text) or None if text else None


def _name(tag: str) -> str:
    return tag.rpartition("}")[2]


def _depth(element: Any) -> int:
    return sum(1 for _ in element.iterancestors())


def _forget_before(element: Any) -> None:
    for one in (element, *element.iterancestors()):
        while one.getprevious() is not None:
            del one.getparent()[0]
