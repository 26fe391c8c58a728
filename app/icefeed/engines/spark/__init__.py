"""The engine that runs on Spark, and adds SQL, merges and Delta. Nothing else imports PySpark."""
