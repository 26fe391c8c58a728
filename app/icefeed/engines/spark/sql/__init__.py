"""The SQL that a batch's rows pass through on Spark: transforms, checks and merges."""
