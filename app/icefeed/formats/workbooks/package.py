"""Streams the XML parts of an .xlsx or .ods file, an element at a time."""

import re
from collections.abc import Collection, Iterator
from xml.etree.ElementTree import Element, TreeBuilder, XMLParser
from zipfile import ZipFile

from icefeed.errors import BrokenFile
from icefeed.formats.workbooks.book import MOST_BYTES, too_large
from icefeed.schema.causes import quote_content

# Small, so that elements are gone before the garbage collector would look at them.
_STEP_BYTES = 4 * 1024
_BLOCK_BYTES = 256 * 1024
_LONGEST_ELEMENT_BYTES = 32 * 1024**2
_MOST_NODES_IN_ELEMENT = 500_000
_DOCTYPE = re.compile(rb"[^<]*+(?:<[?!](?!DOCTYPE)[^<]*+)*+<!DOCTYPE[^<>]*\[")
# The attribute that we set on an element whose start has been yielded.
_WAS_YIELDED = "announced"


def local_name(element: Element) -> str:
    return element.tag.rpartition("}")[2]


class Package:
    """A workbook's zip archive. The names of its parts match in any case, with either slash."""

    def __init__(self, archive: ZipFile) -> None:
        self._archive = archive
        self._parts = {_part_key(part.filename): part for part in archive.infolist()}

    def has(self, name: str) -> bool:
        return _part_key(name) in self._parts

    def blocks(self, name: str) -> Iterator[bytes]:
        part = self._parts.get(_part_key(name))
        if part is None:
            raise BrokenFile(f"it lacks its part {quote_content(name)}; write and upload it again")
        if part.file_size > MOST_BYTES:
            raise too_large(
                f"its part {quote_content(name)} has over {MOST_BYTES >> 20} MB, unpacked"
            )
        with self._archive.open(part) as stream:
            while block := stream.read(_BLOCK_BYTES):
                yield block

    def elements(
        self, name: str, whole: Collection[str], starts: Collection[str] = ()
    ) -> Iterator[Element]:
        """Yields the elements of a part that have these local names, in order and at any depth.

        Those in `whole` come with all their content. Those in `starts` come before their content,
        and only their attributes may be used. Memory holds no more than one of them and a block.
        """
        builder = TreeBuilder()
        document = builder.start("document", {})
        parser = XMLParser(target=builder)
        taker = _ElementTaker(whole, starts)
        # How much has been parsed since an element was last finished.
        held_bytes = 0
        held_nodes = 0
        for number, block in enumerate(self.blocks(name)):
            if number == 0 and _DOCTYPE.match(block):
                raise BrokenFile(
                    f"its part {quote_content(name)} has a DTD; open the workbook and save it"
                )
            finished_before = taker.finished
            # Expat scans an unfinished tag anew at each step, which is slow for a very long one.
            step = len(block) if held_bytes else _STEP_BYTES
            for start in range(0, len(block), step):
                parser.feed(block[start : start + step])
                yield from taker.take_from(document, is_open=True)
            if taker.finished > finished_before:
                held_bytes = 0
                held_nodes = 0
                continue
            held_bytes += len(block)
            held_nodes += block.count(b"<") + block.count(b"=")
            if held_bytes > _LONGEST_ELEMENT_BYTES or held_nodes > _MOST_NODES_IN_ELEMENT:
                raise too_large(f"a row or a text in its part {quote_content(name)} is too large")
        parser.close()
        yield from taker.take_from(document, is_open=False)


class _ElementTaker:
    """Takes the finished elements out of a tree that is still being parsed."""

    def __init__(self, whole: Collection[str], starts: Collection[str]) -> None:
        self._whole = whole
        self._starts = starts
        self.finished = 0

    def take_from(self, parent: Element, is_open: bool) -> Iterator[Element]:
        """Yields the wanted elements below `parent`, and removes all finished ones from it."""
        children = parent[:]
        # The parser may still be adding to the last child of an open element.
        unfinished = children[-1] if is_open and children else None
        count = len(children) if unfinished is None else len(children) - 1
        del parent[:count]
        self.finished += count
        for child in children:
            name = local_name(child)
            if name in self._whole:
                if child is not unfinished:
                    yield child
                continue
            if name in self._starts and not child.get(_WAS_YIELDED):
                child.set(_WAS_YIELDED, "yes")
                yield child
            yield from self.take_from(child, is_open=child is unfinished)


def _part_key(name: str) -> str:
    return name.replace("\\", "/").lstrip("/").lower()
