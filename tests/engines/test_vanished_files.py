import pytest

from icefeed.engines.spark.jvm import translating_errors
from icefeed.errors import TransientError


@pytest.mark.spark
@pytest.mark.both_formats
def test_a_tables_file_that_goes_during_a_read_is_a_transient_error(feed):
    feed.upload("a", [1])
    feed.run()
    rows = feed.session.table(feed.sql_name())
    for path in feed.place().rglob("*.parquet"):
        path.unlink()
    with (
        pytest.raises(TransientError, match="Cannot read the rows"),
        translating_errors("read the rows"),
    ):
        rows.collect()
