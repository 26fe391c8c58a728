"""Opens a feed's tables, and works out which columns they have."""
