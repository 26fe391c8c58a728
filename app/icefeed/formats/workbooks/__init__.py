"""Reads Excel's and OpenOffice's workbooks.

`xlsx`, `ods` and `xls` each parse one kind of file into the sheets and rows of `book`. `reader`
then chooses the sheets (`sheets`), finds their headers (`layout`) and makes columns (`table`).
"""
