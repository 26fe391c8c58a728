"""Types, their inference, and the conform step that fits values to them. Nothing here does I/O.

`types` has the model of a schema. `values` defines which text fits which type, and `columns` gives
the same answers for a whole column. `conform` fits a batch to a schema, and falls back on `records`
for rows that must be taken one at a time. `causes` says why a row is rejected.
"""
