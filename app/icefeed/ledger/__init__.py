"""What was loaded, and the commit order that makes it exactly once."""
