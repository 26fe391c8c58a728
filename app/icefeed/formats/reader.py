"""One file, or a range of one, as rows of the table's schema and rejects."""

from collections.abc import Collection, Iterator
from contextlib import closing, nullcontext
from dataclasses import dataclass, field

from icefeed.errors import BrokenFile
from icefeed.formats.archives.rules import is_excluded
from icefeed.formats.bytes import streams
from icefeed.formats.bytes.compression import error_in_member, members
from icefeed.formats.changes.rows import change_rows
from icefeed.formats.chunks import Parser
from icefeed.formats.plan import Chunk, Findings, ReadPlan
from icefeed.formats.read_ahead import ahead
from icefeed.formats.rows.columns import compare_columns
from icefeed.formats.rows.fitting import Fitter, Part
from icefeed.formats.rows.path_fields import path_constants
from icefeed.formats.rows.stored_rejects import StoredRejects, recover_texts, stored_chunks
from icefeed.formats.rows.transform import Transformer
from icefeed.storage.files import SourceFile
from icefeed.storage.store import Readable

_Constants = dict[str, str | None]


@dataclass(frozen=True)
class Piece:
    """A file, or the lines of a plain JSON Lines file that begin in [start, end)."""

    file: SourceFile
    start: int = 0
    end: int | None = None
    first_line: int = 1
    rank: int = 0
    """In its batch's load order."""
    stored: tuple[StoredRejects, ...] = field(default=(), compare=False)
    """If given, these rejects are read in place of the file."""
    spare_cores: int = field(default=0, compare=False)
    """Those that would have nothing to do while it is read."""

    @property
    def offset(self) -> int:
        """Where to open the file: the byte before `start` tells whether a line begins there."""
        return max(self.start - 1, 0)

    @property
    def reads_file(self) -> bool:
        return bool(self.file.size) and (
            not self.stored or any(stored.textless for stored in self.stored)
        )

    @property
    def size(self) -> int:
        if not self.reads_file:
            return sum(stored.size for stored in self.stored)
        return (self.file.size if self.end is None else self.end) - self.start


class Reader:
    def __init__(self, plan: ReadPlan) -> None:
        self._plan = plan
        self._schema = plan.read_schema
        self._transformer = Transformer(plan) if plan.transform else None
        # A reject or a rescue needs the columns outside the schema too.
        self._parser = Parser(plan.options, self._schema, plan.policy.keeps_unknown)

    def parts(self, piece: Piece, stream: Readable, found: Findings) -> Iterator[Part]:
        """Raises BrokenFile, perhaps after some parts. `stream` stands at the piece's offset."""
        found.file, options = piece.file, self._plan.options
        constants = path_constants(piece.file.url, self._plan, found)
        for chunks, from_path in self._members(piece, stream, constants, found):
            fitter = Fitter(self._plan, from_path, found)
            # The other formats read their file again for a reject.
            is_ahead = (
                piece.spare_cores and options.format in ("csv", "json") and not options.changes
            )
            try:
                with closing(ahead(chunks)) if is_ahead else nullcontext(chunks) as read:
                    rows = change_rows(read, options, self._schema, piece.file, found)
                    yield from self._fitted(rows, fitter, from_path, found)
            except BrokenFile as error:
                if found.member is None:
                    raise
                raise error_in_member(found.member, error) from error

    def _members(
        self, piece: Piece, stream: Readable, of_file: _Constants, found: Findings
    ) -> Iterator[tuple[Iterator[Chunk], _Constants]]:
        """Yields the chunks of each member, and the fields that its path fills."""
        plan = self._plan

        def begin(member: str | None) -> _Constants:
            found.begin(member)
            has_values = member and "=" in member
            return path_constants(piece.file.url, plan, found) if has_values else of_file

        if piece.stored:
            for stored in recover_texts(piece.stored, stream, plan, of_file, piece.file):
                from_path = begin(stored.member)
                if stored.member and is_excluded(stored.member, plan.options.exclude):
                    yield iter([Chunk.of_refused(list(stored.rejects))]), from_path
                    continue
                if plan.options.changes:
                    found.detect(**stored.detected or {})
                yield stored_chunks(stored, self._parser, plan, from_path, found), from_path
        elif piece.end is not None:
            lines = streams.lines_of_range(stream, piece.start, piece.end)
            yield self._parser.json.line_chunks(lines, piece.first_line, found), of_file
        else:
            for member in members(stream, plan.options.format, plan.options.exclude, found):
                from_path = begin(member.name)
                yield self._parser.chunks(member, from_path, found), from_path

    def _fitted(
        self, chunks: Iterator[Chunk], fitter: Fitter, from_path: Collection[str], found: Findings
    ) -> Iterator[Part]:
        compared = None
        for chunk in chunks:
            if found.columns not in (None, compared) and (chunk.length or chunk.refused):
                compare_columns(self._plan, from_path, found)
                compared = found.columns
            part = fitter.fitted(chunk)
            for one, column in zip(self._schema.fields, part.rows.columns, strict=True):
                if one.fed and column.null_count < len(column):
                    found.present_fields.add(one.name)
            part.rows = part.rows.select(range(len(self._plan.schema.fields)))
            if self._transformer:
                self._transformer.apply(part, found)
            part.rejects.sort(key=lambda reject: reject.record.line)
            part.member, part.header = found.member, found.header
            yield part
