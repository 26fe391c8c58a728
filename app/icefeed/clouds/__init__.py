"""Each cloud's store and queue. Nothing outside this package imports a cloud's SDK.

`aws/`, `gcs/` and `azure/` each have an `access.py` (endpoint and credentials, without the SDK), a
`clients.py` (the SDK's clients and errors), a store, a queue, and a parser of notifications.
`sftp/` has only a store, which behaves like a local folder.

To add a store:

1. Name its URL schemes in `config/schemes.py`, and the form of its buckets in `config/values.py`.
2. Subclass `RangedStore` in `ranged.py`, as `gcs/store.py` does. `storage/store.py` states what
   each method must promise.
3. Choose it in `stores.py`, and list its libraries in `extras.py` and pyproject.toml.
4. Add it to the `place` fixture in tests/storage/test_stores.py, which tests every store alike.

A queue implements `Queue` in `discovery/queue/queue.py`, is chosen in `stores.py` too, and is
tested in tests/clouds/test_queues.py.
"""
