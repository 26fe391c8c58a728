"""The rules of upserts and history, as functions on Arrow that both engines run on their workers.

An engine brings together all that it has for some keys, as `KeyRows`. `apply.merge` turns that into
a `Change`, which the engine writes. No key's result depends on another key's rows, so an engine may
divide the keys as it likes. docs/modes.md states the same rules for users.
"""
