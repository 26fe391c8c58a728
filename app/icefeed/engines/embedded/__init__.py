"""Guards the embedded SQLite catalog against being moved, restored or lost."""
