"""The engine for a cluster, with SQL, merges and Delta. Nothing else imports PySpark."""
