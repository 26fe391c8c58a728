"""Changes the tables behind the job's back."""

import shutil

import pyarrow as pa

from tests.support.feed.tables import TableReader


class OtherWriter(TableReader):
    def insert(self, id_):
        if self.format == "delta":
            return self.sql(f"INSERT INTO {{t}} (id, note) VALUES ({id_}, 'by hand')")
        table = self.iceberg()
        row = {"id": id_, "note": "by hand"}
        return table.append(pa.Table.from_pylist([row], table.schema().as_arrow()))

    def roll_back(self, version, suffix=""):
        if self.format == "delta":
            self.sql(f"RESTORE TABLE {{t}}{suffix} TO VERSION AS OF {version}")
        else:
            self.iceberg(suffix).manage_snapshots().set_current_snapshot(version).commit()

    def drop(self, suffix=""):
        if self.format == "delta":
            shutil.rmtree(self.place(suffix))
        else:
            self.reader().drop_table(f"{self.schema}.{self.table}{suffix}")
