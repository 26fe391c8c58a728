"""One file, or a range of one, as rows of the table's schema and rejects."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from icefeed.errors import BrokenFile
from icefeed.formats import streams
from icefeed.formats.chunks import Parser
from icefeed.formats.compression import members
from icefeed.formats.fitting import Fitter, Part
from icefeed.formats.kept import Kept, kept_chunks
from icefeed.formats.path_fields import path_constants
from icefeed.formats.plan import Chunk, Findings, ReadPlan, Reject
from icefeed.schema.growth import wanted_by_types
from icefeed.schema.infer import merged_struct
from icefeed.schema.text import Misfit, shown
from icefeed.schema.types import Struct
from icefeed.storage.files import SourceFile
from icefeed.storage.store import Readable


@dataclass(frozen=True)
class Piece:
    """A file, or the lines of a plain JSON Lines file that begin in [start, end)."""

    file: SourceFile
    start: int = 0
    end: int | None = None
    first_line: int = 1
    rank: int = 0
    """In its batch's load order."""
    kept: tuple[Kept, ...] = field(default=(), compare=False)
    """If given, these rejects are read in place of the file."""

    @property
    def offset(self) -> int:
        """Where to open the file: the byte before `start` tells whether a line begins there."""
        return max(self.start - 1, 0)

    @property
    def size(self) -> int:
        if self.kept:
            return sum(kept.size for kept in self.kept)
        return (self.file.size if self.end is None else self.end) - self.start


class Reader:
    def __init__(self, plan: ReadPlan) -> None:
        self._plan = plan
        self._schema = plan.read_schema
        # A reject or a rescue needs the columns outside the schema too.
        self._parser = Parser(plan.options, self._schema, plan.policy.new_fields != "ignore")

    def parts(self, piece: Piece, stream: Readable, found: Findings) -> Iterator[Part]:
        """Raises BrokenFile, perhaps after some parts. `stream` stands at the piece's offset."""
        constants = path_constants(piece.file.url, self._plan, found)
        fitter = Fitter(self._plan, constants, found)
        if piece.kept:
            for kept in piece.kept:
                chunks = kept_chunks(kept, self._plan, constants, found)
                yield from self._fitted(chunks, fitter, found, None)
            return
        if piece.end is not None:
            lines = streams.lines_of_range(stream, piece.start, piece.end)
            chunks = self._parser.json.line_chunks(lines, piece.first_line, found)
            yield from self._fitted(chunks, fitter, found, None)
            return
        for member in members(stream):
            found.lines, found.header, found.own_schema = 0, None, None
            try:
                chunks = self._parser.chunks(member, constants, found)
                yield from self._fitted(chunks, fitter, found, member.name)
            except BrokenFile as error:
                if member.name is None:
                    raise
                raise BrokenFile(f"in {shown(member.name)}, {error}") from error

    def _fitted(
        self, chunks: Iterator[Chunk], fitter: Fitter, found: Findings, member: str | None
    ) -> Iterator[Part]:
        for index, chunk in enumerate(chunks):
            if index == 0 and found.own_schema:
                self._compare(found.own_schema, found)
            part = fitter.fitted(chunk)
            for one, column in zip(self._schema.fields, part.rows.columns, strict=True):
                if one.fed and column.null_count < len(column):
                    found.present_fields.add(one.name)
            part.rows = part.rows.select(range(len(self._plan.schema.fields)))
            part.rejects.sort(key=lambda reject: reject.record.line)
            part.rejects = [_within(member, reject) for reject in part.rejects]
            part.header = found.header
            yield part

    def _compare(self, own: Struct, found: Findings) -> None:
        schema = self._schema
        present = {schema.field_for(f.name).name for f in own.fields if schema.reads(f.name)}
        found.present_fields.update(present)
        if self._plan.policy.new_fields == "add":
            wanted = wanted_by_types(own, schema)
            assert isinstance(wanted, Struct)
            found.wanted = merged_struct(found.wanted, wanted) if found.wanted else wanted
        elif not present:
            names = shown(", ".join(f.name for f in own.fields))
            raise BrokenFile(f"none of its columns ({names}) is in the schema; correct the names")


def _within(member: str | None, reject: Reject) -> Reject:
    if member is None:
        return reject
    return Reject(
        reject.record, Misfit(reject.misfit.field, f"{reject.misfit.reason} (in {shown(member)})")
    )
