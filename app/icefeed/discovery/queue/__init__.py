"""Finds files by the notifications on a queue."""
