"""What can be asked of a feed, besides loading."""
