"""A feed whose files land in moto's S3, which announces them to moto's SQS."""

from contextlib import contextmanager

import boto3

from tests.support.feed import Feed, lines_of


class QueueFeed(Feed):
    slow_batch_seconds = 3
    """Longer than the queue's visibility timeout."""

    def __init__(self, folder, moto, bucket):
        super().__init__(folder)
        self.bucket = bucket
        self.s3 = boto3.client("s3", endpoint_url=moto)
        self.sqs = boto3.client("sqs", endpoint_url=moto)
        made = self.sqs.create_queue(QueueName=bucket, Attributes={"VisibilityTimeout": "2"})
        self.url = made["QueueUrl"]
        self.set(f'source.queue.URL = "{self.url}"', f'aws.endpoint = "{moto}"')
        self._notify(True)

    def write(self, name, content, modified=None):
        """Returns what a notification says of the object."""
        body = content.encode() if isinstance(content, str) else content
        reply = self.s3.put_object(Bucket=self.bucket, Key=f"in/{name}", Body=body)
        return {
            "key": f"in/{name}",
            "bucket": self.bucket,
            "size": len(body),
            "eTag": reply["ETag"].strip('"'),
        }

    def upload_unannounced(self, name, ids):
        with self.unannounced():
            return self.write(name, lines_of(ids))

    @contextmanager
    def unannounced(self):
        self._notify(False)
        yield
        self._notify(True)

    def send(self, *bodies):
        for body in bodies:
            self.sqs.send_message(QueueUrl=self.url, MessageBody=body)

    def counts(self):
        """How many messages are visible, and how many in flight."""
        found = self.sqs.get_queue_attributes(QueueUrl=self.url, AttributeNames=["All"])
        names = ("ApproximateNumberOfMessages", "ApproximateNumberOfMessagesNotVisible")
        return tuple(int(found["Attributes"][name]) for name in names)

    def is_done(self):
        return self.counts() == (0, 0)

    def with_backfill(self, *lines):
        return self.set(f'source.queue.backfill.path = "s3://{self.bucket}/in"', *lines)

    def _notify(self, is_on):
        rule = {
            "QueueArn": f"arn:aws:sqs:us-east-1:123456789012:{self.bucket}",
            "Events": ["s3:ObjectCreated:*", "s3:ObjectRemoved:*"],
        }
        self.s3.put_bucket_notification_configuration(
            Bucket=self.bucket,
            NotificationConfiguration={"QueueConfigurations": [rule] if is_on else []},
        )
