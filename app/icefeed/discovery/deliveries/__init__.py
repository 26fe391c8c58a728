"""Finds the deliveries that are due. `delivery.py` has their states, and the rules for those."""
