"""icefeed's own processes import pandas only for a user's function."""

import sys
from contextlib import closing

import pyarrow as pa

from icefeed.formats.rows.transform import import_function
from icefeed.worker.warming import warm
from icefeed.worker_process import Worker


def test_a_worker_starts_without_pandas_and_yet_converts_a_functions_series():
    def convert_a_series():
        import_function("builtins:int")
        import pandas as pd

        return pa.array(pd.Series([1.5, float("nan")])).to_pylist()

    with closing(Worker()) as worker:
        worker.call(warm)
        assert not worker.call(lambda: "pandas" in sys.modules)
        assert worker.call(convert_a_series) == [1.5, None]
