"""The feed of a test: its files, its commands and its tables."""

from tests.support.feed.ledger import LedgerReader
from tests.support.feed.operator import Operator
from tests.support.feed.other_writer import OtherWriter
from tests.support.feed.producer import Producer, lines_of
from tests.support.feed.project import retry

__all__ = ["Feed", "lines_of", "retry"]


class Feed(Producer, Operator, LedgerReader, OtherWriter):
    """Plays every part around one feed. Each base class holds one part."""
