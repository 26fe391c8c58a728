"""Iceberg tables, reached through the JVM."""
