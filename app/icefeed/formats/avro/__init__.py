"""Reads Avro container files."""
