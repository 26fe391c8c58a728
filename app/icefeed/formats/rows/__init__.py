"""Turns what a reader has parsed into a table's rows, for every format alike."""
