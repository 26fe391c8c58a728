"""What both engines know of Iceberg."""
