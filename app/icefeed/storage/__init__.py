"""Files, and the local folders that hold them."""
