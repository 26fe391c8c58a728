"""The calls to AWS that setup and teardown make, each with the permission that it needs."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from icefeed.clouds.aws import clients as aws
from icefeed.clouds.aws.access import AwsAccess
from icefeed.clouds.aws.provisioning import arns
from icefeed.clouds.aws.provisioning.grants import Grants
from icefeed.clouds.aws.provisioning.rules import (
    Document,
    NotificationRule,
    rules_in,
    with_changed_rules,
)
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
    """A queue that exists."""

    url: str
    attributes: dict[str, str]
    is_ours: bool
    """Whether it has the tag of a queue that setup created."""

    @property
    def grants(self) -> Grants:
        return Grants(self.attributes.get("Policy", ""))


@dataclass(frozen=True)
class TopicSubscription:
    """A subscription to an SNS topic."""

    arn: str
    protocol: str
    endpoint: str


class Cloud:
    """Looks at and changes buckets' rules, queues and topics, and retries while AWS settles.

    Buckets are reached with one access, and queues and topics with another.
    """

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
        """The account of the credentials with which buckets are reached."""
        return arns.account(self._caller_arn(self._bucket_access))

    @property
    def queue_region(self) -> str:
        return str(aws.client("sqs", self._queue_access).meta.region_name)

    def arn(self, service: str, region: str, name: str, account: str | None = None) -> str:
        """Returns the ARN of a queue or topic, by default in the queue's credentials' account."""
        partition = arns.partition(self._queue_caller)
        account = account or arns.account(self._queue_caller)
        return f"arn:{partition}:{service}:{region}:{account}:{name}"

    def bucket_arn(self, bucket: str) -> str:
        return f"arn:{arns.partition(self._queue_caller)}:s3:::{bucket}"

    def bucket_region(self, bucket: str) -> str:
        reply = self._call(self._bucket_access, "s3:GetBucketLocation", bucket, Bucket=bucket)
        region = reply.get("LocationConstraint") or "us-east-1"
        return "eu-west-1" if region == "EU" else str(region)

    def notifications(self, bucket: str) -> Document:
        reply = self._call(self._bucket_access, "s3:GetBucketNotification", bucket, Bucket=bucket)
        return {key: value for key, value in reply.items() if key != "ResponseMetadata"}

    def change_rules(
        self, bucket: str, add: Iterable[NotificationRule], remove: Iterable[NotificationRule]
    ) -> None:
        """Adds and removes notification rules, and waits until the bucket shows the change.

        S3 has no compare-and-swap here, so this reads the rules as late as it can, and again after.
        """
        add = list(add)
        remove = list(remove)

        def put() -> None:
            # A rule to add is removed first, in case an earlier try has added it.
            document = with_changed_rules(self.notifications(bucket), add, remove=add + remove)
            self._call_once(
                self._bucket_access,
                "s3:PutBucketNotification",
                bucket,
                Bucket=bucket,
                NotificationConfiguration=document,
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
        reply = self._call_on(arn, "sqs:GetQueueAttributes", QueueUrl=url, AttributeNames=["All"])
        tags = self._call_on(arn, "sqs:ListQueueTags", QueueUrl=url).get("Tags", {})
        return FoundQueue(url, reply["Attributes"], is_ours=_TAG["Key"] in tags)

    def create_queue(self, arn: str) -> None:
        """Creates the queue with setup's tag, and waits until it can be used."""
        if arns.account(arn) != arns.account(self._queue_caller):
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
        self._call_on(
            arn, "sqs:CreateQueue", QueueName=arns.name(arn), Attributes=attributes, tags=tags
        )

        def confirm() -> None:
            try:
                self._call_on(arn, "sqs:ListQueueTags", QueueUrl=self._queue_url(arn))
            except Missing as missing:
                raise TransientError(f"{arn} is new, and cannot be used yet.") from missing

        self._retry.call(confirm)

    def set_queue_grants(self, arn: str, grants: Grants) -> None:
        url = self._queue_url(arn)
        self._call_on(
            arn, "sqs:SetQueueAttributes", QueueUrl=url, Attributes={"Policy": grants.text}
        )

    def delete_queue(self, arn: str) -> None:
        self._call_on(arn, "sqs:DeleteQueue", QueueUrl=self._queue_url(arn))

    def topic_grants(self, arn: str) -> Grants | None:
        """Returns the topic's policy, or None if there is no such topic."""
        try:
            reply = self._call_on(arn, "sns:GetTopicAttributes", TopicArn=arn)
        except Missing:
            return None
        return Grants(reply["Attributes"].get("Policy", ""))

    def is_our_topic(self, arn: str) -> bool:
        return _TAG in self._call_on(arn, "sns:ListTagsForResource", ResourceArn=arn).get(
            "Tags", ()
        )

    def create_topic(self, arn: str) -> None:
        self._call_on(arn, "sns:CreateTopic", Name=arns.name(arn), Tags=[_TAG])

    def set_topic_grants(self, arn: str, grants: Grants) -> None:
        change = {"AttributeName": "Policy", "AttributeValue": grants.text}
        self._call_on(arn, "sns:SetTopicAttributes", TopicArn=arn, **change)

    def delete_topic(self, arn: str) -> None:
        self._call_on(arn, "sns:DeleteTopic", TopicArn=arn)

    def subscriptions(self, topic: str) -> list[TopicSubscription]:
        """Returns the topic's subscriptions. A topic that does not exist has none."""
        subscriptions: list[TopicSubscription] = []
        page: dict[str, str] = {}
        while True:
            try:
                reply = self._call_on(topic, "sns:ListSubscriptionsByTopic", TopicArn=topic, **page)
            except Missing:
                return []
            subscriptions += (
                TopicSubscription(entry["SubscriptionArn"], entry["Protocol"], entry["Endpoint"])
                for entry in reply.get("Subscriptions", ())
            )
            if not reply.get("NextToken"):
                return subscriptions
            page = {"NextToken": reply["NextToken"]}

    def is_subscribed(self, topic: str, queue: str) -> bool:
        return any(subscription.endpoint == queue for subscription in self.subscriptions(topic))

    def subscribe(self, topic: str, queue: str) -> None:
        raw = {"RawMessageDelivery": "true"}
        self._call_on(
            topic, "sns:Subscribe", TopicArn=topic, Protocol="sqs", Endpoint=queue, Attributes=raw
        )

    def unsubscribe(self, topic: str, subscription: TopicSubscription) -> None:
        self._call_on(topic, "sns:Unsubscribe", SubscriptionArn=subscription.arn)

    @cached_property
    def _queue_caller(self) -> str:
        """The ARN of the identity with which queues are reached."""
        return self._caller_arn(self._queue_access)

    def _caller_arn(self, access: AwsAccess) -> str:
        reply = self._call(access.for_other_service(), "sts:GetCallerIdentity", "STS")
        return str(reply["Arn"])

    def _queue_url(self, arn: str) -> str:
        where = {"QueueName": arns.name(arn), "QueueOwnerAWSAccountId": arns.account(arn)}
        return str(self._call_on(arn, "sqs:GetQueueUrl", **where)["QueueUrl"])

    def _call_on(self, arn: str, action: str, /, **arguments: Any) -> Any:
        """Makes a call about a queue or topic, in the region of its ARN."""
        access = (
            self._queue_access
            if action.startswith("sqs")
            else self._queue_access.for_other_service()
        )
        return self._call(replace(access, region=arns.region(arn)), action, arn, **arguments)

    def _call(self, access: AwsAccess, action: str, subject: str, /, **arguments: Any) -> Any:
        return self._retry.call(lambda: self._call_once(access, action, subject, **arguments))

    def _call_once(self, access: AwsAccess, action: str, subject: str, /, **arguments: Any) -> Any:
        """Makes one call, named by its IAM action. `subject` is what errors say it was about."""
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
        if operation.endswith("BucketNotification"):  # Their operations have longer names.
            operation += "Configuration"
        with aws.translating_errors(attempt, permission, explain):
            return aws.call(service, access, operation, **arguments)
