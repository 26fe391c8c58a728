"""Iceberg and Delta tables, and the SQL that shapes their rows, reached through the JVM."""
