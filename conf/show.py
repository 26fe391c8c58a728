"""Prints a table of ./warehouse, without Java: python conf/show.py SCHEMA.TABLE [SORT_COLUMN…]."""

import sys

from pyiceberg.catalog.sql import SqlCatalog

table, *sort_columns = sys.argv[1:]
catalog = SqlCatalog("icefeed", uri="sqlite:///warehouse/catalog.db")
rows = catalog.load_table(table).scan().to_pandas()
print(rows.sort_values(sort_columns).to_string(index=False))
