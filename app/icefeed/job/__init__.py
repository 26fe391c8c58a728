"""The Spark session, the streaming query, and one batch from top to bottom."""
