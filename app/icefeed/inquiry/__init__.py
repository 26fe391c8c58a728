"""Answers about a job: `status`, `explain` and `verify`. Nothing here writes."""
