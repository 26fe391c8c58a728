"""Reads lines of text and fixed-width files."""
