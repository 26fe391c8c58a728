"""Bytes to Arrow, one file a format."""
