"""Has a worker do its slow imports before its first file, while it would only be waiting."""

import importlib

import pyarrow as pa


def warm(*modules: str) -> None:
    for module in ("icefeed.worker.work", *modules):
        importlib.import_module(module)
    pa.array([])  # On Spark, Arrow imports pandas at its first conversion.
