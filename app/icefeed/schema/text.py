"""The classes that mark a value from a file with the kind of value that it was there.

Readers convert nothing: a number stays the text that the file has, so that the conform step can
tell whether its field would lose any of it. A plain `str` is a value that its file says is a
string, as JSON's are.
"""

from typing import Any

from icefeed.schema.causes import RejectCode


class Number(str):
    """A number as it was written."""

    __slots__ = ()


class Cell(str):
    """Text that has no type of its own, as in CSV or a folder's name."""

    __slots__ = ()


class Blob(str):
    """Bytes, as base64."""

    __slots__ = ()


class JsonText(str):
    """Text that its file says is JSON, so that `5` is a number and `"5"` a string."""

    __slots__ = ()


class NotJsonText(str):
    """A string that only looks like a JSON object or array: a variant says that it is a string."""

    __slots__ = ()


class DoubtfulCell(Cell):
    """A cell that has two readings, or none. A field that reads it rejects the row.

    The reject gets its `reason` and `code`.
    """

    reason: str
    code = RejectCode.AMBIGUOUS


class XmlText(Cell):
    """The text of an XML element or attribute. Where an array is wanted, it is the one item."""

    __slots__ = ()


class JoinedXmlText(XmlText):
    """Text that was joined across an XML element's children. Only a string may take it.

    The digits of `10<sup>3</sup>` are no number.
    """

    __slots__ = ()


class XmlElement(dict[str, Any]):
    """An XML element's attributes and children. Any text of its own is among them, under `KEY`."""

    KEY = "value"
    text: XmlText | None = None
    is_leaf = False
    """Whether it has no child elements."""

    @classmethod
    def wrap_text(cls, value: Any) -> Any:
        """Wraps XML text in an element that has nothing else. Any other value is returned as is."""
        return cls({cls.KEY: value}) if isinstance(value, XmlText) else value


class UnionBranch(dict[str, Any]):
    """A record from an Avro union of several kinds of record. Only `name` tells which it is."""

    def __init__(self, name: str, members: dict[str, Any]) -> None:
        super().__init__(members)
        self.name = name

    def wrapped(self) -> dict[str, Any]:
        """Returns `{name: members}`, which is how JSON text and a schema tell the kinds apart."""
        return {self.name: dict(self)}
