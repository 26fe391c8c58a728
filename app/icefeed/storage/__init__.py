"""Local folders and S3."""
