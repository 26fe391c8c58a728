"""Iceberg tables, through Iceberg's Java library."""
