"""What runs a feed's tasks and opens its tables."""
