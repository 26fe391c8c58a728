"""Turns a HOCON config into validated, frozen settings, or into a list of all its mistakes.

A config passes through these modules, in this order:

    scanner, hocon   read the text as plain dictionaries, lists and strings: the "raw" keys
    feeds            merges each feed's keys with the defaults (see also `folders` and `claims`)
    load             applies the rules that span several keys, and then validates
    settings         declares every key, with its type and default
    mistakes         words what was wrong

To add a key, give its section in `settings.py` a field, and add it to docs/configuration.md, as a
test demands. If its text needs a parser of its own, put that in `values.py`. If it depends on
another key, put the rule in `source_keys.py`, `destination_keys.py`, `delivery_keys.py` or
`changes.py`. The options of a field under `source.schema` are in `fields.py`.
"""
