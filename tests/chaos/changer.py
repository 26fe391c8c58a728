"""Uploads records whose keys recur, and knows the rows that a merge is to make of them."""

import json
from collections import defaultdict

from tests.chaos.uploader import Uploader
from tests.stories.records import RecordSource, versions

_KEYS = range(-40, 0)
"""The keys that recur. The ids that a file has to itself are never negative."""


class Changer(Uploader):
    """Each file also has a row with an id of its own, which shows whether it has landed."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self._is_history = self._feed.settings().destination.mode == "history"
        self._source = RecordSource(self._dice, has_deletes=True)
        self._records = {}
        """Those of each file, by the file's own id."""

    def check(self):
        """Each key has just the rows that the records of the landed files give."""
        rows = self._feed.rows()
        own_ids = [row["id"] for row in rows if row["id"] not in _KEYS]
        assert len(own_ids) == len(set(own_ids))
        by_key = defaultdict(list)
        for record in sorted(
            (r for id_ in own_ids for r in self._records[id_]), key=lambda r: r.at
        ):
            by_key[record.key].append(record)
        columns = ("_valid_from", "_valid_to") if self._is_history else ("at",)
        for key in _KEYS:
            found = [tuple(row[c] for c in (*columns, "note")) for row in rows if row["id"] == key]
            assert sorted(found) == self._rows_of(by_key[key]), by_key[key]
        self._tally["looks at the table"] += 1

    def landed_ids(self):
        return [id_ for id_ in self._feed.ids() if id_ not in _KEYS]

    def _rows_of(self, records):
        if self._is_history:
            return [(first.at, end and end.at, first.note) for first, end in versions(records)]
        return [(newest.at, newest.note) for newest in records[-1:] if not newest.is_delete]

    def _upload(self, name):
        own_id = next(self._ids)
        bad = [f"bad {next(self._ids)}" for _ in range(self._dice.choice([0, 0, 0, 1, 2]))]
        keys = self._dice.choices(_KEYS, k=self._dice.randint(1, 10))
        self._records[own_id] = records = [self._source.draw(key) for key in keys]
        self.files[name] = [own_id], bad
        self._tally.update(files=1, rows=1 + len(records), rejects=len(bad))
        rows = [{"id": id_, "at": 0} for id_ in (own_id, *bad)] + [r.as_json() for r in records]
        return self._feed.write(name, "".join(json.dumps(row) + "\n" for row in rows))
