import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from icefeed.errors import PassingFault
from icefeed.tables.jvm import translated


def test_a_tables_file_that_goes_during_a_read_is_a_passing_fault(session, tmp_path):
    path = tmp_path / "50.checkpoint.parquet"
    pq.write_table(pa.table({"id": [1]}), path)
    rows = session.spark.read.parquet(str(path))
    path.unlink()
    with pytest.raises(PassingFault, match="Cannot read the log"), translated("read the log"):
        rows.collect()
