"""Transforms and merges: the rows that pass through Spark."""
