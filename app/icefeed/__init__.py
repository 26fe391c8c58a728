"""Loads files that land in S3 or a folder into Iceberg tables, exactly once."""
