"""Turns a file's bytes into rows of the table's schema, and rejects.

`reader.Reader` runs the steps, as a `plan.ReadPlan` says. `bytes` and `archives` unpack the file.
`chunks.Parser` chooses the format's reader, each in a module or package of its own, which parses
the file into chunks. `rows` fits those to the schema.
"""
