"""What runs on workers: tasks, receipts and the Parquet writer."""
