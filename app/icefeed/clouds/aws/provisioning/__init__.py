"""`icefeed aws`, and the check of a queue."""
