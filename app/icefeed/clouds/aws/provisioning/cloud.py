"""The calls that set-up makes, each with the permission that it needs."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from icefeed.clouds.aws import clients as aws
from icefeed.clouds.aws.access import AwsAccess
from icefeed.clouds.aws.provisioning.grants import Grants
from icefeed.clouds.aws.provisioning.rules import Document, NotificationRule, changed, rules_in
from icefeed.clouds.aws.sqs import MISSING_QUEUE_CODES
from icefeed.errors import IcefeedError, TransientError
from icefeed.retry import Retry

RETENTION_SECONDS = 14 * 86400

_TAG = {"Key": "icefeed:created-by", "Value": "icefeed aws setup"}
_MISSING_CODES = (*MISSING_QUEUE_CODES, "NotFound", "ResourceNotFound", "NoSuchBucket")
# SQS takes up to a minute to apply a policy, and as long to free a deleted queue's name.
_SETTLING_SECONDS = 70


class Missing(IcefeedError):
    """There is no such queue, topic or bucket."""


@dataclass(frozen=True)
class FoundQueue:
    url: str
    attributes: dict[str, str]
    is_ours: bool

    @property
    def grants(self) -> Grants:
        return Grants(self.attributes.get("Policy", ""))


@dataclass(frozen=True)
class Subscription:
    arn: str
    protocol: str
    endpoint: str


class Cloud:
    """Buckets are reached with one access, queues and topics with another."""

    def __init__(
        self,
        bucket_access: AwsAccess,
        queue_access: AwsAccess,
        give_up_after_seconds: float = _SETTLING_SECONDS,
    ) -> None:
        self._bucket_access = bucket_access
        self._queue_access = queue_access
        self._retry = Retry(give_up_after_seconds)

    @cached_property
    def bucket_account(self) -> str:
        return self._caller(self._bucket_access)[4]

    @property
    def queue_region(self) -> str:
        return str(aws.client("sqs", self._queue_access).meta.region_name)

    def arn(self, service: str, region: str, name: str, account: str | None = None) -> str:
        _, partition, _, _, own_account, *_ = self._queue_caller
        return f"arn:{partition}:{service}:{region}:{account or own_account}:{name}"

    def bucket_arn(self, bucket: str) -> str:
        return f"arn:{self._queue_caller[1]}:s3:::{bucket}"

    def bucket_region(self, bucket: str) -> str:
        reply = self._call(self._bucket_access, "s3:GetBucketLocation", bucket, Bucket=bucket)
        found = reply.get("LocationConstraint") or "us-east-1"
        return "eu-west-1" if found == "EU" else str(found)

    def notifications(self, bucket: str) -> Document:
        reply = self._call(self._bucket_access, "s3:GetBucketNotification", bucket, Bucket=bucket)
        return {key: value for key, value in reply.items() if key != "ResponseMetadata"}

    def change_rules(
        self, bucket: str, add: Iterable[NotificationRule], remove: Iterable[NotificationRule]
    ) -> None:
        """S3 has no compare-and-swap here, so this reads as late as it can, and again after."""
        add, remove = list(add), list(remove)

        def put() -> None:
            self._once(
                self._bucket_access,
                "s3:PutBucketNotification",
                bucket,
                Bucket=bucket,
                NotificationConfiguration=changed(self.notifications(bucket), add, add + remove),
                ExpectedBucketOwner=self.bucket_account,
            )

        def confirm() -> None:
            present = set(rules_in(self.notifications(bucket)))
            if not present.issuperset(add) or not present.isdisjoint(remove):
                raise TransientError(
                    f"The rules of {bucket} are not as they were set: S3 is slow to show them, or "
                    "someone else has changed them."
                )

        self._retry.call(put)
        self._retry.call(confirm)

    def find_queue(self, arn: str) -> FoundQueue | None:
        try:
            url = self._queue_url(arn)
        except Missing:
            return None
        found = self._on(arn, "sqs:GetQueueAttributes", QueueUrl=url, AttributeNames=["All"])
        tags = self._on(arn, "sqs:ListQueueTags", QueueUrl=url).get("Tags", {})
        return FoundQueue(url, found["Attributes"], _TAG["Key"] in tags)

    def create_queue(self, arn: str) -> None:
        if arn.split(":")[4] != self._queue_caller[4]:
            raise IcefeedError(
                f"{arn} does not exist, and is in another account than these credentials. Correct "
                "source.queue.URL, or set source.queue.role_arn."
            )
        attributes = {
            "MessageRetentionPeriod": str(RETENTION_SECONDS),
            "VisibilityTimeout": "60",
            "SqsManagedSseEnabled": "true",
        }
        tags = {_TAG["Key"]: _TAG["Value"]}
        self._on(arn, "sqs:CreateQueue", QueueName=_name(arn), Attributes=attributes, tags=tags)

        def confirm() -> None:
            try:
                self._on(arn, "sqs:ListQueueTags", QueueUrl=self._queue_url(arn))
            except Missing as missing:
                raise TransientError(f"{arn} is new, and cannot be used yet.") from missing

        self._retry.call(confirm)

    def set_queue_grants(self, arn: str, grants: Grants) -> None:
        url = self._queue_url(arn)
        self._on(arn, "sqs:SetQueueAttributes", QueueUrl=url, Attributes={"Policy": grants.text})

    def delete_queue(self, arn: str) -> None:
        self._on(arn, "sqs:DeleteQueue", QueueUrl=self._queue_url(arn))

    def topic_grants(self, arn: str) -> Grants | None:
        """None if there is no such topic."""
        try:
            found = self._on(arn, "sns:GetTopicAttributes", TopicArn=arn)
        except Missing:
            return None
        return Grants(found["Attributes"].get("Policy", ""))

    def is_our_topic(self, arn: str) -> bool:
        return _TAG in self._on(arn, "sns:ListTagsForResource", ResourceArn=arn).get("Tags", ())

    def create_topic(self, arn: str) -> None:
        self._on(arn, "sns:CreateTopic", Name=_name(arn), Tags=[_TAG])

    def set_topic_grants(self, arn: str, grants: Grants) -> None:
        change = {"AttributeName": "Policy", "AttributeValue": grants.text}
        self._on(arn, "sns:SetTopicAttributes", TopicArn=arn, **change)

    def delete_topic(self, arn: str) -> None:
        self._on(arn, "sns:DeleteTopic", TopicArn=arn)

    def subscriptions(self, topic: str) -> list[Subscription]:
        """A topic that does not exist has none."""
        found: list[Subscription] = []
        page: dict[str, str] = {}
        while True:
            try:
                reply = self._on(topic, "sns:ListSubscriptionsByTopic", TopicArn=topic, **page)
            except Missing:
                return []
            found += (
                Subscription(s["SubscriptionArn"], s["Protocol"], s["Endpoint"])
                for s in reply.get("Subscriptions", ())
            )
            if not reply.get("NextToken"):
                return found
            page = {"NextToken": reply["NextToken"]}

    def subscribe(self, topic: str, queue: str) -> None:
        raw = {"RawMessageDelivery": "true"}
        self._on(
            topic, "sns:Subscribe", TopicArn=topic, Protocol="sqs", Endpoint=queue, Attributes=raw
        )

    def unsubscribe(self, topic: str, subscription: Subscription) -> None:
        self._on(topic, "sns:Unsubscribe", SubscriptionArn=subscription.arn)

    @cached_property
    def _queue_caller(self) -> list[str]:
        return self._caller(self._queue_access)

    def _caller(self, access: AwsAccess) -> list[str]:
        return str(self._call(access.beside(), "sts:GetCallerIdentity", "STS")["Arn"]).split(":")

    def _queue_url(self, arn: str) -> str:
        where = {"QueueName": _name(arn), "QueueOwnerAWSAccountId": arn.split(":")[4]}
        return str(self._on(arn, "sqs:GetQueueUrl", **where)["QueueUrl"])

    def _on(self, arn: str, action: str, /, **arguments: Any) -> Any:
        access = self._queue_access if action.startswith("sqs") else self._queue_access.beside()
        return self._call(replace(access, region=arn.split(":")[3]), action, arn, **arguments)

    def _call(self, access: AwsAccess, action: str, subject: str, /, **arguments: Any) -> Any:
        return self._retry.call(lambda: self._once(access, action, subject, **arguments))

    def _once(self, access: AwsAccess, action: str, subject: str, /, **arguments: Any) -> Any:
        attempt = f"call {action} on {subject}"
        permission = action

        def explain(refusal: aws.AwsError) -> IcefeedError | None:
            if refusal.code in _MISSING_CODES:
                return Missing(f"{subject} does not exist. Check its name, region and endpoint.")
            if refusal.code.endswith("QueueDeletedRecently"):
                return TransientError(f"{subject} was deleted less than a minute ago.")
            if (refusal.code, action) == ("InvalidArgument", "s3:PutBucketNotification"):
                return TransientError(
                    f"S3 cannot send to a destination of the rules of {subject}: a new policy is "
                    "not in force yet, a destination's KMS key does not admit S3, or another "
                    "rule's destination is gone."
                )
            return None

        if "ExpectedBucketOwner" in arguments:
            permission += " to an identity in the bucket's own account (see aws.role_arn)"
        service, _, operation = action.partition(":")
        operation += "Configuration" * operation.endswith("BucketNotification")
        with aws.translated(attempt, permission, explain):
            return aws.call(service, access, operation, **arguments)


def _name(arn: str) -> str:
    return arn.rpartition(":")[2]
