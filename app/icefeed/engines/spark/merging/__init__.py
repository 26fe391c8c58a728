"""Runs the rules of `merge/` on Spark's executors, for Iceberg and Delta alike.

`gathering` has Spark bring each key's rows together, and `tasks` merges them in the Python workers.
In `writing`, those also write the files of an Iceberg table that merges on read. Any other table
takes the result through one MERGE, from `statement`. `merger` takes these steps for a batch.
"""
