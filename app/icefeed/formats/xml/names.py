"""Decides what an element or attribute is called in a record.

It goes by its local name, unless the schema asks for its full one, or a namesake has a better right
to that name. Namesakes are the children and attributes of one element that share a local name. Full
names are `media:title`, `@id` for a plain attribute, and `:title` for an element without a prefix.

A "tag" here is lxml's `{namespace}name`, with `@` before it for an attribute.
"""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from icefeed.errors import BrokenFile
from icefeed.formats.xml.events import XML_NAMESPACE
from icefeed.schema.causes import quote_content
from icefeed.schema.types import Array, Field, Map, Struct, fold_name

FROM_ROOT = "$."
"""The start of a `from` that is a path from the root element, to a value outside the rows."""
MOST_NAMES = 200_000
MOST_NAME_BYTES = 16 * 1024**2
TOO_MANY_NAMES = (
    f"it has over {MOST_NAMES:,} different names, or 16 MB of them; write data as values, not names"
)
_MOST_NAMESAKES = 100
_MOST_REMEMBERED = 200


class Rank(IntEnum):
    """The order in which namesakes have a right to their local name. The lowest gets it."""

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


def rank_of(tag: str, full_name: str, parent_tag: str) -> Rank:
    namespace = namespace_of(tag)
    if tag.startswith("@"):
        return Rank.FOREIGN_ATTRIBUTE if namespace else Rank.ATTRIBUTE
    if not namespace:
        return Rank.NO_NAMESPACE
    if namespace == namespace_of(parent_tag):
        return Rank.PARENTS_NAMESPACE
    return Rank.DEFAULT_NAMESPACE if full_name == tag else Rank.FOREIGN_ELEMENT


def full_element_name(element: Any, parent_tag: str) -> str:
    """Returns `prefix:name` or `:name`, or the tag of a foreign element that has no prefix."""
    tag: str = element.tag
    if not element.prefix and namespace_of(tag) not in ("", namespace_of(parent_tag)):
        return tag
    return f"{element.prefix or ''}:{local_name(tag)}"


def full_attribute_name(element: Any, key: str) -> str:
    """Returns `prefix:name`, or `@name` for an attribute without a namespace."""
    namespace = namespace_of(key)
    if not namespace:
        return f"@{key}"
    prefixes = element.nsmap | {"xml": XML_NAMESPACE}
    prefix = next(prefix for prefix, uri in prefixes.items() if prefix and uri == namespace)
    return f"{prefix}:{local_name(key)}"


@dataclass
class SchemaNode:
    """What the schema expects of an element, and of those inside it."""

    children: dict[str, "SchemaNode"] = field(default_factory=dict)
    """The nodes of the children and attributes that fields ask for, by folded name."""
    any_child: "SchemaNode | None" = None
    """The node of any other child: an item of an array, or a value of a map."""
    is_text: bool = False
    is_array: bool = False
    is_map: bool = False
    full_name_sources: dict[str, str] = field(default_factory=dict)
    """The `from` of a field such as `title, from: "media:title"`, by the field's folded name."""

    @classmethod
    def for_row(cls, schema: Struct) -> "SchemaNode":
        """Returns a row's node. The values outside the row are its children too, by `from`."""
        node = cls()
        node._add(Field("", schema))
        return node

    def child(self, name: str) -> "SchemaNode":
        return self.children.get(fold_name(name)) or self.any_child or _NOT_IN_SCHEMA

    def _add(self, target: Field) -> None:
        """Records that the element fills this field."""
        match target.type:
            case Struct() as struct:
                for member in struct.fed:
                    self._add_member(member)
            case Array(item):
                # The items stand here, or inside a wrapper that stands here.
                self.is_array = True
                self._add(item)
                self.any_child = self.any_child or SchemaNode()
                self.any_child._add(item)
            case Map(_, value):
                self.is_map = True
                self.any_child = self.any_child or SchemaNode()
                self.any_child._add(value)
            case _:
                self.is_text = not target.as_json

    def _add_member(self, member: Field) -> None:
        for spelling in map(fold_name, member.spellings):
            self.children.setdefault(spelling, SchemaNode())._add(member)
            if "." in spelling and not spelling.startswith(FROM_ROOT):
                below = self
                for step in spelling.split("."):
                    below = below.children.setdefault(step, SchemaNode())
                below._add(member)
        name = fold_name(member.name)
        source = member.sources[-1] if member.sources else ""
        if fold_name(source).endswith((f":{name}", f"@{name}")) and "." not in source:
            self.full_name_sources[name] = source


_NOT_IN_SCHEMA = SchemaNode()


class Place:
    """A path within the rows, and what is known of the elements or attributes that it leads to."""

    __slots__ = (
        "attributes",
        "chunk",
        "doubt",
        "elements",
        "full_name",
        "has_text",
        "key",
        "lacked_text",
        "met_with_element",
        "namesakes",
        "parent",
        "rank",
        "schema",
        "tag",
    )

    def __init__(self, parent: "Place | None", tag: str, full_name: str, chunk: int) -> None:
        self.parent = parent
        self.tag = tag
        self.full_name = full_name
        self.rank = rank_of(tag, full_name, parent.tag if parent else "")
        self.chunk = chunk
        """The number of the chunk in which it was first met."""
        self.key = ""
        """Its name in a record."""
        self.schema = _NOT_IN_SCHEMA
        self.elements: dict[str, Place] = {}
        self.attributes: dict[str, Place] = {}
        self.namesakes: dict[str, list[Place]] = {}
        """Its elements and attributes, by their folded local names."""
        self.met_with_element = False
        """Whether one element has had both this attribute and a child of the same name."""
        self.doubt: str | None = None
        """Why a row that has it is rejected, if its name is ambiguous."""
        self.has_text = False
        """Whether it has been met with text of its own."""
        self.lacked_text = False
        """Whether it has been met with only children, which may be markup."""


class ElementNames:
    """Learns the places of one file as its rows are read, and gives each its key."""

    def __init__(self, schema: SchemaNode) -> None:
        self.chunk = 0
        """The number of the chunk that is being read."""
        self.has_changed = False
        """Whether what has been learnt may give the chunk's earlier rows other values."""
        self.schema = schema
        self._tops: dict[tuple[str, str], Place] = {}
        self._remembered: dict[Place, None] = {}
        self._count = 0
        self._bytes = 0

    def top(self, tag: str, source: str = "") -> Place:
        """Returns the place of a row, or of the value outside it that `source` names."""
        place = self._tops.get((tag, source))
        if place is None:
            place = self._new(None, tag, source)
            place.schema = self.schema.child(source) if source else self.schema
            self._tops[tag, source] = place
        return place

    def add(self, parent: Place, tag: str, full_name: str) -> Place:
        """Makes the place of a newly met child or attribute, which may rename its namesakes."""
        place = self._new(parent, tag, full_name)
        siblings = parent.attributes if tag.startswith("@") else parent.elements
        siblings[tag.removeprefix("@")] = place
        local = fold_name(local_name(tag))
        namesakes = parent.namesakes.setdefault(local, [])
        namesakes.append(place)
        if len(namesakes) > _MOST_NAMESAKES:
            raise BrokenFile(
                f"it has {quote_content(local)} in over {_MOST_NAMESAKES} namespaces; "
                "write data as values"
            )
        self._assign_keys(parent, local)
        return place

    def keep_apart(self, attribute: Place) -> None:
        """Learns that an attribute and an element of one name are two things."""
        if not attribute.met_with_element:
            assert attribute.parent
            attribute.met_with_element = True
            self._assign_keys(attribute.parent, fold_name(local_name(attribute.tag)))

    def see_text(self, place: Place) -> None:
        """Learns that a place has text, so that mere markup in its earlier rows is text too."""
        place.has_text = True
        self.has_changed |= place.lacked_text

    def remember(self, place: Place) -> None:
        """Adds a place to `snapshot`, because its reading depends on other rows."""
        if len(self._remembered) < _MOST_REMEMBERED:
            self._remembered[place] = None

    def snapshot(self) -> list[Any]:
        """Returns what a reject needs to be read as its file was, as JSON can hold it."""
        return [
            [_path_to(place), place.met_with_element, place.has_text] for place in self._remembered
        ]

    def restore(self, snapshot: list[Any]) -> None:
        """Learns again what `snapshot` returned when the file was loaded."""
        for (top, *steps), met_with_element, has_text in snapshot:
            place = self.top(*top)
            for tag, full_name in steps:
                siblings = place.attributes if tag.startswith("@") else place.elements
                place = siblings.get(tag.removeprefix("@")) or self.add(place, tag, full_name)
            place.has_text = has_text
            if met_with_element:
                self.keep_apart(place)

    def _new(self, parent: Place | None, tag: str, full_name: str) -> Place:
        self._count += 1
        self._bytes += len(tag)
        if self._count > MOST_NAMES or self._bytes > MOST_NAME_BYTES:
            raise BrokenFile(TOO_MANY_NAMES)
        return Place(parent, tag, full_name, self.chunk)

    def _assign_keys(self, parent: Place, local: str) -> None:
        """Gives a key to each of the parent's places that have this local name."""
        namesakes = parent.namesakes[local]
        asked_for = parent.schema.children
        # One that the schema asks for by its full name makes no claim to the local one.
        claimants = [place for place in namesakes if fold_name(place.full_name) not in asked_for]
        owners, doubt = _owners_of_local_name(claimants, local, parent.schema)
        for place in namesakes:
            key = local_name(place.tag) if place in owners else place.full_name
            place.doubt = doubt if place in claimants else None
            if len(namesakes) > 1:
                self.remember(place)
            if place.key not in ("", key):
                self.has_changed = True
                if place.chunk < self.chunk and local in asked_for:
                    raise _renamed_too_late(place, local)
            if place.key != key:
                place.key = key
                place.schema = parent.schema.child(key)
                for inner_name in place.namesakes:
                    self._assign_keys(place, inner_name)


def _owners_of_local_name(
    claimants: list[Place], local: str, parent_schema: SchemaNode
) -> tuple[list[Place], str | None]:
    """Returns the namesakes that go by their local name.

    None does if two namespaces have an equal right. Then, if a field asks for that name, the
    second result is the reason to reject the rows.
    """
    best_rank = min((place.rank for place in claimants), default=Rank.NO_NAMESPACE)
    owners = [place for place in claimants if place.rank == best_rank]
    if len({namespace_of(place.tag) for place in owners}) > 1:
        if local in parent_schema.children and local not in parent_schema.full_name_sources:
            names = " or ".join(quote_content(place.full_name) for place in owners)
            return [], f"{local} could be {names}; name one in the field's `from`"
        return [], None
    if best_rank < Rank.ATTRIBUTE:
        # Some writers give a value as an attribute in one row and as an element in the next.
        owners += [
            place
            for place in claimants
            if place.rank == Rank.ATTRIBUTE and not place.met_with_element
        ]
    return owners, None


def _path_to(place: Place | None) -> list[list[str]]:
    """Returns the tag and the full name of each place from the top down to this one."""
    path = []
    while place:
        path.append([place.tag, place.full_name])
        place = place.parent
    return path[::-1]


def _renamed_too_late(place: Place, local: str) -> BrokenFile:
    return BrokenFile(
        f"its first rows have only {quote_content(place.full_name)} for {local}, and a later "
        "one has something else of that name; give the first a field with that full name in `from`"
    )
