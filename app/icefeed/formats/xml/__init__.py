"""XML, one element at a time."""

from icefeed.formats.xml.proposals import likely_row_tag
from icefeed.formats.xml.reader import XmlReader

__all__ = ["XmlReader", "likely_row_tag"]
