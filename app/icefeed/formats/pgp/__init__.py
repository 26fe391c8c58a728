"""Decrypts PGP messages through the `gpg` program.

`framing` recognises a message and checks what lies around it, `keys` runs gpg with the config's
key, and `decryption` hands out the plain text once gpg has found all of it intact.
"""
