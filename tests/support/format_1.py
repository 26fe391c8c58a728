"""As a program, with the first release on the path: fills a warehouse of each format in FOLDER.

Its `tests.support` is that of the release.
"""

import sys
from contextlib import suppress
from pathlib import Path

import icefeed
from tests.support import faults
from tests.support.feed import Feed
from tests.support.spark_session import open_for_both_formats

BIG = 2**40
FIELDS = "{ name: id, type: int }, { name: note, type: string }, { name: v, type: int }"


def feed_in(folder, session, table_format, table):
    (place := folder / f"{table}_{table_format}").mkdir()
    feed = Feed(place, session.choice.warehouse, session).in_format(table_format)
    feed.set(f"destination.table = {table}", f"source.schema = [{FIELDS}]")
    return feed


def appended(feed):
    feed.set("source.file.format = csv", "destination.lineage = true")
    rows = f'1,Ann,1\n{BIG},José,1\n3,Smith, John,\n4,"say \\"hi\\"",1\n{BIG + 1},"C:\\\\tmp",1\n'
    feed.write("rejects", f"id,note,v\n{rows}".encode("cp1252"))
    feed.write("undone", "id,note,v\n5,x,1\n")
    feed.run()
    feed.amender().undo(["undone"])
    feed.write("in doubt", "id,note,v\n6,x,1\nbad,x,1\n")
    faults.at("after_rejects", faults.crash)
    with suppress(faults.Crash):
        feed.run()


def upserted(feed):
    feed.set("destination { mode = upsert, keys = [id] }")
    records = [{"id": 1, "note": "rejected", "v": BIG}, {"id": 2, "note": "rejected", "v": BIG}]
    feed.send_records("first", *records, {"id": 3}, modified=100)
    feed.send_records("second", {"id": 1, "note": "newest"}, modified=200)
    feed.run()


if __name__ == "__main__":
    print(icefeed.__file__)
    root = Path(sys.argv[1])
    with open_for_both_formats(root) as opened:
        for format_ in ("iceberg", "delta"):
            appended(feed_in(root, opened, format_, "appended"))
        upserted(feed_in(root, opened, "iceberg", "upserted"))
