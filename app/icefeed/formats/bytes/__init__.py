"""Turns a file into blocks of bytes or text: streams, compression and encodings."""
