"""Reads XML, one row element at a time.

`events` parses the file, and `rows` picks the rows out of it, while `surroundings` looks at the
rest. `values` converts each row to a record, with the keys that `names` chooses.
"""

from icefeed.formats.xml.proposals import likely_row_tag
from icefeed.formats.xml.reader import XmlReader

__all__ = ["XmlReader", "likely_row_tag"]
