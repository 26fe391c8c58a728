"""Reaches Iceberg's catalogs and files through pyiceberg, for both engines."""
