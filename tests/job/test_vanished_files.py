import pytest

from icefeed.errors import PassingFault
from icefeed.tables.jvm import translated


@pytest.mark.both_formats
def test_a_tables_file_that_goes_during_a_read_is_a_passing_fault(feed, session):
    feed.upload("a", [1])
    feed.run()
    rows = session.spark.table(feed.sql_name())
    for path in feed.place().rglob("*.parquet"):
        path.unlink()
    with pytest.raises(PassingFault, match="Cannot read the rows"), translated("read the rows"):
        rows.collect()
