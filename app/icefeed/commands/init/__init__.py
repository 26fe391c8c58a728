"""`init`: drafts a config for files that have none yet.

- `command.py` samples the files, and decides whether they are one table or several.
- `file_settings.py` finds the settings that the files need in order to be read.
- `fields.py` improves on the inferred types.
- `arrival.py` finds whether the files come in marked folders, or as full exports.
- `text.py` writes the config.
"""
