"""Finds the source's new files. It gives their names, sizes and times, and never reads rows."""
