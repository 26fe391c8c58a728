"""What runs on executors: tasks, receipts and the Parquet writer."""
