"""Files, and the stores that hold them.

`files.py` has `SourceFile` and the spellings of URLs, `store.py` the `Store` interface, and
`local.py` the store for local folders. The clouds' stores are in `icefeed.clouds`, whose docstring
says how to add one.
"""
