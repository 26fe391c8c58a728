"""Lets time pass for a feed's tables, by dating their files back."""

import os
import time

LAST_MONTH = time.time() - 30 * 86400
LAST_YEAR = time.time() - 365 * 86400


def date_back(path, seconds):
    os.utime(path, (seconds, seconds))


def age(feed):
    """As if the tables, and all that is in their folders, had been made last month."""
    for suffix in ("", "_files", "_rejects"):
        for file in feed.place(suffix).rglob("*"):
            # Delta knows its later commits by their times.
            if "_delta_log" not in file.parts or file.name == f"{0:020d}.json":
                date_back(file, LAST_MONTH)
