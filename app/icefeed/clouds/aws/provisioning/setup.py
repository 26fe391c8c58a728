"""Plans the queue and the rule that feeds it. What is there already needs no step."""

from collections.abc import Iterator
from functools import partial

from icefeed.clouds.aws.provisioning.cloud import Cloud
from icefeed.clouds.aws.provisioning.grants import Grants
from icefeed.clouds.aws.provisioning.rules import Rule, overlap, rules_in
from icefeed.clouds.aws.provisioning.target import Step, resource_name
from icefeed.errors import AccessDenied, ConfigError, IcefeedError

NEW_TOPIC = "new"


class Setup:
    def __init__(
        self, cloud: Cloud, bucket: str, prefix: str, queue: str, topic: str | None
    ) -> None:
        self._cloud = cloud
        self._bucket = bucket
        self._prefix = prefix
        self._queue = queue
        self._region = cloud.bucket_region(bucket)
        self._may_create_topic = topic == NEW_TOPIC
        if self._may_create_topic:  # Named for the folder, so that its next job finds it.
            topic = cloud.arn("sns", self._region, resource_name(bucket, bucket, prefix))
        self._topic = topic
        self._target = topic or queue

    def steps(self) -> list[Step]:
        """The rule comes last, since S3 tries its destination at once."""
        self._check_target()
        add, remove, is_ours = self._rule_changes()
        steps = list(self._for_queue(is_ours))
        if self._topic:
            steps += self._for_topic(self._topic, is_ours)
        changes = [f"add a rule that sends uploads to {self._url(r)} to {r.target}" for r in add]
        changes += [f"remove the rule for {self._url(rule)} that it replaces" for rule in remove]
        if changes:
            change = partial(self._cloud.change_rules, self._bucket, add, remove)
            steps.append(Step(", and ".join(changes), change))
        return steps

    def _check_target(self) -> None:
        if self._queue.endswith(".fifo") or self._target.endswith(".fifo"):
            raise ConfigError("S3 cannot notify a FIFO queue or topic. Use a standard one.")
        if self._target.split(":")[3] != self._region:
            remedy = "Use one there" if self._topic else "Use a queue there, or add --topic new"
            raise ConfigError(
                f"{self._bucket} is in {self._region}, so it cannot notify {self._target}. "
                f"{remedy}."
            )

    def _rule_changes(self) -> tuple[list[Rule], list[Rule], bool]:
        """What to add and remove, and whether the rule that will serve is setup's own."""
        rules = rules_in(self._cloud.notifications(self._bucket))
        in_the_way = [rule for rule in rules if rule.overlaps(self._prefix)]
        for rule in in_the_way:
            if rule.target == self._target and rule.covers(self._prefix):
                return [], [], rule.is_ours
        for rule in in_the_way:
            is_replaceable = rule.is_ours and rule.target in (self._target, self._queue)
            if not (is_replaceable and rule.prefix.startswith(self._prefix)):
                raise overlap(self._bucket, self._prefix, rule)
        return [Rule.ours(self._target, self._prefix)], in_the_way, True

    def _for_queue(self, rule_is_ours: bool) -> Iterator[Step]:
        cloud, queue = self._cloud, self._queue
        found = cloud.find_queue(queue)
        if found is None:
            yield Step(f"create the queue {queue}", partial(cloud.create_queue, queue))
        # Whoever made the way into their own queue has seen to its policy.
        is_our_way = not self._is_subscribed() if self._topic else rule_is_ours
        grants = found.grants if found else Grants()
        source = self._topic or cloud.bucket_arn(self._bucket)
        if source not in grants.our_sources and (found is None or found.is_ours or is_our_way):
            account = self._topic.split(":")[4] if self._topic else cloud.bucket_account
            grant = partial(cloud.set_queue_grants, queue, grants.allowing(queue, source, account))
            yield Step(f"let {source} send to the queue", grant)

    def _for_topic(self, topic: str, rule_is_ours: bool) -> Iterator[Step]:
        cloud, source = self._cloud, self._cloud.bucket_arn(self._bucket)

        def grant() -> None:
            grants = cloud.topic_grants(topic) or Grants()
            cloud.set_topic_grants(topic, grants.allowing(topic, source, cloud.bucket_account))

        # Without a rule of ours it may be another account's topic, which we may only subscribe to.
        if rule_is_ours:
            grants = cloud.topic_grants(topic)
            if grants is None and not self._may_create_topic:
                raise IcefeedError(f"{topic} does not exist. Check it, or use --topic new.")
            if grants is None:
                yield Step(f"create the topic {topic}", partial(cloud.create_topic, topic))
            if grants is None or source not in grants.our_sources:
                yield Step(f"let {source} publish to the topic", grant)
        if not self._is_subscribed():
            subscribe = partial(cloud.subscribe, topic, self._queue)
            yield Step(f"subscribe the queue to {topic}", subscribe)

    def _is_subscribed(self) -> bool:
        try:
            subscriptions = self._cloud.subscriptions(self._target)
        except AccessDenied:  # As on another account's topic. Subscribing again changes nothing.
            return False
        return any(subscription.endpoint == self._queue for subscription in subscriptions)

    def _url(self, rule: Rule) -> str:
        return f"s3://{self._bucket}/{rule.prefix}"
