"""Stores and queues. Nothing else imports a cloud's SDK."""
