"""SFTP servers as a source: how to sign in, the connections, and the store."""
