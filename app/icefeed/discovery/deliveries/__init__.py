"""Finds the deliveries that are complete, by success files and manifests."""
