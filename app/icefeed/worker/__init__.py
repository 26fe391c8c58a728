"""What runs on workers: tasks, their receipts, and the Parquet writer."""
