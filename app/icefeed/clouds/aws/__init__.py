"""S3, SQS and the credentials for both."""
