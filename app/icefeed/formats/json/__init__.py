"""Reads JSON Lines, arrays and documents. Start at `lines`.

There are two paths, which must give the same rows. The careful one parses a record at a time in
Python. The fast one (`fast` and `reshaping`) hands many lines to Arrow, and gives up when in doubt.
"""
