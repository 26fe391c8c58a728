"""Reads CSV files. Start at `reader`, which takes a file through these steps:

1. `layout` finds the dialect, the header and the first row in the file's first 4 MB.
2. `records` cuts the text into blocks of whole records.
3. `table` splits each block into columns of text.
4. `nulls` and `conventions` rewrite the cells in the spelling that `schema.conform` reads.

The readers of text and of workbooks use `header` and the last step too.
"""
