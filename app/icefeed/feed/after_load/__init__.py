"""Moves, deletes or tags source files once they have landed."""
