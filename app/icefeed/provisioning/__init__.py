"""What a queue needs in AWS: making it, removing it, and finding what is missing."""
