"""Types, inference and the conform step, as pure functions."""
