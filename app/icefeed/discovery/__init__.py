"""Finds files. It yields descriptors, never rows."""
