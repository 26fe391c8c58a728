"""Decides what an element or attribute is called in a record.

It goes by its local name, unless the schema asks for its full one, or something beside it has a
better right to that name. Full names are `media:title`, `@id` for a plain attribute, and `:title`
for an element without a prefix.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from icefeed.errors import BrokenFile
from icefeed.formats.xml.events import XML_NAMESPACE
from icefeed.schema.text import shown
from icefeed.schema.types import Array, Field, Map, Struct, folded

ABOVE = "$."
MOST_NAMES = 200_000
MOST_NAME_BYTES = 16 * 1024**2
TOO_MANY_NAMES = (
    f"it has over {MOST_NAMES:,} different names, or 16 MB of them; write data as values, not names"
)
_MOST_NAMESAKES = 100
_MOST_REMEMBERED = 200


class Rank(IntEnum):
    """The lowest has the right to a local name."""

    NO_NAMESPACE = 0
    PARENTS_NAMESPACE = 1
    DEFAULT_NAMESPACE = 2
    ATTRIBUTE = 3
    FOREIGN_ELEMENT = 4
    FOREIGN_ATTRIBUTE = 5


def local_name(tag: str) -> str:
    return tag.rpartition("}")[2].removeprefix("@")


def namespace_of(tag: str) -> str:
    return tag.rpartition("}")[0].removeprefix("@")[1:]


def rank_of(tag: str, full_name: str, parents_tag: str) -> Rank:
    """An attribute's tag starts with `@`."""
    namespace = namespace_of(tag)
    if tag.startswith("@"):
        return Rank.FOREIGN_ATTRIBUTE if namespace else Rank.ATTRIBUTE
    if not namespace:
        return Rank.NO_NAMESPACE
    if namespace == namespace_of(parents_tag):
        return Rank.PARENTS_NAMESPACE
    return Rank.DEFAULT_NAMESPACE if full_name == tag else Rank.FOREIGN_ELEMENT


def element_name(element: Any, parents_tag: str) -> str:
    """Returns the full name. A foreign element without a prefix has its namespace in braces."""
    tag: str = element.tag
    if not element.prefix and namespace_of(tag) not in ("", namespace_of(parents_tag)):
        return tag
    return f"{element.prefix or ''}:{local_name(tag)}"


def attribute_name(element: Any, key: str) -> str:
    """Returns the full name."""
    if not (namespace := namespace_of(key)):
        return f"@{key}"
    prefixes = element.nsmap | {"xml": XML_NAMESPACE}
    prefix = next(one for one, uri in prefixes.items() if one and uri == namespace)
    return f"{prefix}:{local_name(key)}"


@dataclass
class Wanted:
    """What the schema makes of an element."""

    children: dict[str, "Wanted"] = field(default_factory=dict)
    """By folded name."""
    any_child: "Wanted | None" = None
    is_text: bool = False
    is_array: bool = False
    is_map: bool = False
    only_full: dict[str, str] = field(default_factory=dict)
    """The `from` of a field such as `title, from: "media:title"`, by the field's folded name."""

    @classmethod
    def of(cls, schema: Struct) -> "Wanted":
        """The values above the row are among its children, by their whole `from`."""
        wanted = cls()
        wanted._add(Field("", schema))
        return wanted

    def child(self, name: str) -> "Wanted":
        return self.children.get(folded(name)) or self.any_child or _NOTHING

    def _add(self, one: Field) -> None:
        match one.type:
            case Struct() as struct:
                for member in struct.fed:
                    self._add_member(member)
            case Array(item):
                # The items stand here, or inside a wrapper that stands here.
                self.is_array = True
                self._add(item)
                self.any_child = self.any_child or Wanted()
                self.any_child._add(item)
            case Map(_, value):
                self.is_map = True
                self.any_child = self.any_child or Wanted()
                self.any_child._add(value)
            case _:
                self.is_text = not one.as_json

    def _add_member(self, member: Field) -> None:
        for spelling in map(folded, member.spellings):
            self.children.setdefault(spelling, Wanted())._add(member)
            if "." in spelling and not spelling.startswith(ABOVE):
                below = self
                for step in spelling.split("."):
                    below = below.children.setdefault(step, Wanted())
                below._add(member)
        own = folded(member.name)
        last = member.sources[-1] if member.sources else ""
        if folded(last).endswith((f":{own}", f"@{own}")) and "." not in last:
            self.only_full[own] = last


_NOTHING = Wanted()


class Place:
    """All elements or attributes that one path leads to."""

    __slots__ = (
        "attributes",
        "chunk",
        "doubt",
        "elements",
        "full_name",
        "has_text",
        "is_beside_namesake",
        "key",
        "lacked_text",
        "namesakes",
        "parent",
        "rank",
        "tag",
        "wanted",
    )

    def __init__(self, parent: "Place | None", tag: str, full_name: str, chunk: int) -> None:
        self.parent = parent
        self.tag = tag
        self.full_name = full_name
        self.rank = rank_of(tag, full_name, parent.tag if parent else "")
        self.chunk = chunk
        """The one in which it was first met."""
        self.key = ""
        """Its name in a record."""
        self.wanted = _NOTHING
        self.elements: dict[str, Place] = {}
        self.attributes: dict[str, Place] = {}
        self.namesakes: dict[str, list[Place]] = {}
        """Its elements and attributes, by their folded local names."""
        self.is_beside_namesake = False
        """Whether this attribute has been met beside an element of its name."""
        self.doubt: str | None = None
        """Why a row that has it is rejected."""
        self.has_text = False
        self.lacked_text = False
        """Whether it has been met with only children, which may be markup."""


class ElementNames:
    """Learns the places of one file."""

    def __init__(self, wanted: Wanted) -> None:
        self.chunk = 0
        self.has_changed = False
        """Whether what has been learnt may give the chunk's earlier rows other values."""
        self.wanted = wanted
        self._tops: dict[tuple[str, str], Place] = {}
        self._remembered: dict[Place, None] = {}
        self._count = 0
        self._bytes = 0

    def top(self, tag: str, source: str = "") -> Place:
        """Returns the place of a row, or of the value above it that `source` names."""
        if (place := self._tops.get((tag, source))) is None:
            place = self._tops[tag, source] = self._new(None, tag, source)
            place.wanted = self.wanted.child(source) if source else self.wanted
        return place

    def add(self, parent: Place, tag: str, full_name: str) -> Place:
        """An attribute's tag starts with `@`."""
        place = self._new(parent, tag, full_name)
        siblings = parent.attributes if tag.startswith("@") else parent.elements
        siblings[tag.removeprefix("@")] = place
        local = folded(local_name(tag))
        namesakes = parent.namesakes.setdefault(local, [])
        namesakes.append(place)
        if len(namesakes) > _MOST_NAMESAKES:
            raise BrokenFile(
                f"it has {shown(local)} in over {_MOST_NAMESAKES} namespaces; write data as values"
            )
        self._settle(parent, local)
        return place

    def meet(self, attribute: Place) -> None:
        """Learns that an attribute and an element of one name are two things."""
        if not attribute.is_beside_namesake:
            assert attribute.parent
            attribute.is_beside_namesake = True
            self._settle(attribute.parent, folded(local_name(attribute.tag)))

    def see_text(self, place: Place) -> None:
        place.has_text = True
        self.has_changed |= place.lacked_text

    def remember(self, place: Place) -> None:
        """Has `learnt` tell of a place whose reading depends on other rows."""
        if len(self._remembered) < _MOST_REMEMBERED:
            self._remembered[place] = None

    def learnt(self) -> list[Any]:
        """Returns what a reject needs to be read as its file was, as JSON can hold it."""
        return [
            [list(_path(place))[::-1], place.is_beside_namesake, place.has_text]
            for place in self._remembered
        ]

    def learn(self, learnt: list[Any]) -> None:
        for (top, *steps), is_beside_namesake, has_text in learnt:
            place = self.top(*top)
            for tag, full_name in steps:
                siblings = place.attributes if tag.startswith("@") else place.elements
                place = siblings.get(tag.removeprefix("@")) or self.add(place, tag, full_name)
            place.has_text = has_text
            if is_beside_namesake:
                self.meet(place)

    def _new(self, parent: Place | None, tag: str, full_name: str) -> Place:
        self._count += 1
        self._bytes += len(tag)
        if self._count > MOST_NAMES or self._bytes > MOST_NAME_BYTES:
            raise BrokenFile(TOO_MANY_NAMES)
        return Place(parent, tag, full_name, self.chunk)

    def _settle(self, parent: Place, local: str) -> None:
        """Gives a key to each of the parent's places that have this local name."""
        namesakes = parent.namesakes[local]
        asked_for = parent.wanted.children
        free = [one for one in namesakes if folded(one.full_name) not in asked_for]
        best = min((one.rank for one in free), default=Rank.NO_NAMESPACE)
        owners = [one for one in free if one.rank == best]
        doubt = None
        if len({namespace_of(one.tag) for one in owners}) > 1:
            if local in asked_for and local not in parent.wanted.only_full:
                names = " or ".join(shown(one.full_name) for one in owners)
                doubt = f"{local} could be {names}; name one in the field's `from`"
            owners = []
        elif best < Rank.ATTRIBUTE:
            # Some writers give a value as an attribute in one row and as an element in the next.
            owners += [o for o in free if o.rank == Rank.ATTRIBUTE and not o.is_beside_namesake]
        for place in namesakes:
            key = local_name(place.tag) if place in owners else place.full_name
            place.doubt = doubt if place in free else None
            if len(namesakes) > 1:
                self.remember(place)
            if place.key not in ("", key):
                self.has_changed = True
                if place.chunk < self.chunk and local in asked_for:
                    raise _taken_too_early(place, local)
            if place.key != key:
                place.key = key
                place.wanted = parent.wanted.child(key)
                for inner in place.namesakes:
                    self._settle(place, inner)


def _path(place: Place | None) -> Iterator[list[str]]:
    while place:
        yield [place.tag, place.full_name]
        place = place.parent


def _taken_too_early(place: Place, local: str) -> BrokenFile:
    return BrokenFile(
        f"its first rows have only {shown(place.full_name)} for {local}, and a later one has "
        "something else of that name; give the first a field with that full name in `from`"
    )
