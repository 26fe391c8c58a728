"""What must hold for the keys that recur in a merge's files.

Each file also has rows with ids of their own, which show whether it has landed.
"""

from itertools import combinations

from tests.stories.records import FILTERED, RECURRING_KEYS, REFUSED, TOO_WIDE, versions
from tests.stories.tables import is_present


class MergeLaws:
    """The laws for one feed."""

    def __init__(self, feed, config, tables):
        self._feed = feed
        self._table = config.tables[feed]
        self._config = config
        self._merge = config.merge
        self._tables = tables
        self._seconds = {}
        """The time that each content had when it landed."""
        self._ever_rejected = set()
        self._in_doubt = set()
        """The records whose rejects a rollback may have taken from them, or left behind."""
        self._inserted = {}
        """The record that `insert_missing` has taken, by the table's generation and the key."""

    def note_landed(self, contents):
        for content in contents:
            self._seconds.setdefault(content, content.seconds)

    def after_rollback(self, is_accepted):
        self._inserted.clear()
        if is_accepted:
            self._in_doubt |= self._ever_rejected | self._rejected()

    def check_after_run(self, landed):
        rejected = self._rejected()
        self._ever_rejected |= rejected
        ordered = self._in_order(landed)
        for record in ordered:
            if record.at in rejected:
                self.a_record_is_rejected_only_for_a_reason(record)
        for key in RECURRING_KEYS:
            records = [record for record in ordered if record.key == key]
            rows = self._tables.rows_of(self._table, key if self._feed == "a" else -key)
            assert any(
                self._gives(applied, rows) for applied in self._choices(records, rejected)
            ), f"{self._feed} has {rows} of {records}, with the rejects {rejected}"

    def a_record_is_rejected_only_for_a_reason(self, record):
        is_refused = self._merge.condition == "check" and record.note == REFUSED
        may_be_overtaken = self._merge.is_partial
        assert record.qty == TOO_WIDE or is_refused or may_be_overtaken, f"{record} is rejected"

    def the_newest_record_gives_the_row(self, records, rows):
        """So no deleted key comes back either."""
        if not records or records[-1].is_delete:
            is_flagged = bool(records) and self._merge.is_soft
            return [is_present(row) for row in rows] == ([False] if is_flagged else [])
        *older, newest = records
        notes = {newest.note}
        if self._merge.is_partial and newest.note is None:
            notes = self._notes_to_keep(older)
        return len(rows) == 1 and is_present(rows[0]) and _is_of(rows[0], newest, notes)

    def the_first_row_stays(self, records, rows):
        if len(rows) != 1 or not records:
            return not rows and not records
        (row,) = rows
        generation = self._tables.generation(self._table)
        is_unchanged = self._inserted.setdefault((generation, row["id"]), row["at"]) == row["at"]
        return is_unchanged and any(_is_of(row, record, {record.note}) for record in records)

    def each_change_has_a_version(self, records, rows):
        expected = versions(records)
        rows = sorted(rows, key=lambda row: row["_valid_from"])
        if self._merge.has_order_by:
            found = [(r["note"], r["qty"], r["_valid_from"], r["_valid_to"]) for r in rows]
            return found == [(r.note, r.qty, r.at, end and end.at) for r, end in expected]
        found = [(row["note"], row["qty"], is_present(row)) for row in rows]
        return found == [(first.note, first.qty, end is None) for first, end in expected]

    def _gives(self, records, rows):
        if self._config.takes_snapshots:
            # The records are those of the newest snapshot, which says nothing of earlier rows.
            present = [row for row in rows if is_present(row)]
            return self.the_newest_record_gives_the_row(records, present)
        if self._config.mode == "history":
            return self.each_change_has_a_version(records, rows)
        if self._config.mode == "insert_missing":
            return self.the_first_row_stays(records, rows)
        return self.the_newest_record_gives_the_row(records, rows)

    def _notes_to_keep(self, older):
        """Returns the notes that a row may have after a partial record without one.

        A late record is dropped if the row has a note, so that may be any older record's.
        """
        notes = {record.note for record in older}
        return notes - {None} if older and older[-1].note else notes | {None}

    def _in_order(self, contents):
        contents = sorted(contents, key=self._seconds.get)
        records = [record for content in contents for record in content.records]
        if self._merge.condition == "where":
            records = [record for record in records if record.note != FILTERED]
        return sorted(records, key=lambda r: r.at) if self._merge.has_order_by else records

    def _choices(self, records, rejected):
        """Yields the records that may have applied: those that are not rejected, if in no doubt."""
        doubtful = [record.at for record in records if record.at in self._in_doubt]
        for size in range(len(doubtful) + 1):
            for more in combinations(doubtful, size):
                left_out = (rejected - self._in_doubt).union(more)
                applied = [record for record in records if record.at not in left_out]
                if self._merge.condition != "check" or all(r.note != REFUSED for r in applied):
                    yield applied

    def _rejected(self):
        return {record["at"] for record in self._tables.rejected(self._table, self._feed)}


def _is_of(row, record, notes):
    return (row["at"], row["qty"]) == (record.at, record.qty) and row["note"] in notes
