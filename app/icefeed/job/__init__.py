"""The process around a feed: its loop, upkeep, metrics and jars."""
