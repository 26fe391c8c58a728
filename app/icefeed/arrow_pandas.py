"""Keeps pyarrow from importing pandas, which takes a third of a worker's start.

pyarrow tries that import once, at its first conversion, in case it is ever given a Series. icefeed
gives it none, but a user's function may.
"""

import importlib.util
import sys
from importlib.abc import MetaPathFinder

import pyarrow as pa


class _WithoutPandas(MetaPathFinder):
    def find_spec(self, fullname: str, *_: object) -> None:
        if fullname == "pandas":
            raise ModuleNotFoundError(name=fullname)


def skip_pandas() -> None:
    """Has pyarrow's try fail. Only for the start of a process that is icefeed's own."""
    finder = _WithoutPandas()
    sys.meta_path.insert(0, finder)
    try:
        pa.array([])
    finally:
        sys.meta_path.remove(finder)


def use_pandas() -> None:
    """Undoes `skip_pandas`, if pandas is installed. Else a Series' NaN would not become null."""
    if importlib.util.find_spec("pandas"):
        pa.nulls(0).to_pandas()
