"""Merges on the local engine, in bounded memory.

Workers spool the batch's records, and the stored rows of their keys, to a temporary folder, sorted
by key. Each range of keys is then merged by a task of its own. Start at `merger.py`.
"""
