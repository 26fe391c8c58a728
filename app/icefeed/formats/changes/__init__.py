"""The files of tools that replicate a database, as rows with an operation and an order."""
