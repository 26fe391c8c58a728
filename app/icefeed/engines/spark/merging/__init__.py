"""Runs the rules of `merge/` on Spark's executors, for Iceberg and Delta alike.

`gathering` has Spark bring each key's rows together, `tasks` merges them in the Python workers, and
`statement` writes the result with one MERGE. `merger` takes these steps for a batch.
"""
