"""Azure's Blob Storage and its queues."""
