"""Reads zip and tar archives."""
