"""What runs on workers: tasks, their receipts, and the Parquet writer.

The driver packs a batch's files into tasks (`tasks.py`) and runs them (`rounds.py`). For each task,
a worker reads the files and writes their rows (`work.py`), and returns a receipt (`receipts.py`).
"""
