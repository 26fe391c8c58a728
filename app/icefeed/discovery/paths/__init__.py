"""Decides by its path whether a file belongs to a feed."""
