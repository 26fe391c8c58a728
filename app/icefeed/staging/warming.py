"""What a process can do before its first file, while it would only be waiting."""

import importlib

import pyarrow as pa


def import_all() -> None:
    importlib.import_module("icefeed.staging.worker")
    pa.array([])  # Arrow imports pandas on its first conversion.


def warm(_task: object, needs_s3: bool) -> None:
    import_all()
    if needs_s3:
        importlib.import_module("icefeed.storage.s3")
