"""Plans the queue and the rule that feeds it. What is there already needs no step."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from icefeed.clouds.aws.provisioning import arns
from icefeed.clouds.aws.provisioning.cloud import Cloud
from icefeed.clouds.aws.provisioning.grants import Grants
from icefeed.clouds.aws.provisioning.rules import NotificationRule, overlap_error, rules_in
from icefeed.clouds.aws.provisioning.target import Step, resource_name
from icefeed.errors import AccessDenied, ConfigError, IcefeedError

NEW_TOPIC = "new"
"""The value of `--topic` that has setup create one."""


class _RuleChanges(NamedTuple):
    """What is to change in one bucket's rules."""

    add: list[NotificationRule]
    remove: list[NotificationRule]
    uses_our_rule: bool
    """Whether any rule that will announce the folders is setup's own."""


class Setup:
    """Plans how the uploads to some folders reach one queue, directly or through a topic."""

    def __init__(
        self, cloud: Cloud, folders: Sequence[tuple[str, str]], queue: str, topic: str | None
    ) -> None:
        """Takes each of `folders` as a bucket and a prefix, and `queue` and `topic` as ARNs."""
        self._cloud = cloud
        self._queue = queue
        self._prefixes: dict[str, list[str]] = {}
        for bucket, prefix in sorted(folders):
            outermost = self._prefixes.setdefault(bucket, [])
            if not prefix.startswith(tuple(outermost)):  # S3 refuses a rule within another.
                outermost.append(prefix)
        self._may_create_topic = topic == NEW_TOPIC
        if self._may_create_topic:  # Named for the folder, so that its next job finds it.
            bucket, prefix = folders[0]
            name = resource_name(bucket, bucket, prefix)
            topic = cloud.arn("sns", cloud.bucket_region(bucket), name)
        self._topic = topic
        self._target = topic or queue

    def steps(self) -> list[Step]:
        """Returns the steps. The rules come last, since S3 tries their destination at once."""
        rule_steps = []
        buckets_with_our_rules = []
        for bucket in self._prefixes:
            self._check_target(bucket)
            changes = self._rule_changes(bucket)
            if changes.uses_our_rule:
                buckets_with_our_rules.append(bucket)
            if changes.add or changes.remove:
                rule_steps.append(self._rule_step(bucket, changes))
        steps = list(self._queue_steps(buckets_with_our_rules))
        if self._topic:
            steps += self._topic_steps(self._topic, buckets_with_our_rules)
        return steps + rule_steps

    def _rule_step(self, bucket: str, changes: _RuleChanges) -> Step:
        descriptions = [
            f"add a rule that sends uploads to s3://{bucket}/{rule.prefix} to {rule.target}"
            for rule in changes.add
        ]
        descriptions += [
            f"remove the rule for s3://{bucket}/{rule.prefix} that it replaces"
            for rule in changes.remove
        ]
        change = partial(self._cloud.change_rules, bucket, changes.add, changes.remove)
        return Step(", and ".join(descriptions), change)

    def _check_target(self, bucket: str) -> None:
        if self._queue.endswith(".fifo") or self._target.endswith(".fifo"):
            raise ConfigError("S3 cannot notify a FIFO queue or topic. Use a standard one.")
        region = self._cloud.bucket_region(bucket)
        if arns.region(self._target) != region:
            remedy = "Use one there" if self._topic else "Use a queue there, or add --topic new"
            raise ConfigError(
                f"{bucket} is in {region}, so it cannot notify {self._target}. {remedy}."
            )

    def _rule_changes(self, bucket: str) -> _RuleChanges:
        """Works out the bucket's changes. Raises if a rule that must stay is in the way."""
        rules = rules_in(self._cloud.notifications(bucket))
        add = []
        remove = []
        uses_our_rule = False
        for prefix in self._prefixes[bucket]:
            in_the_way = [rule for rule in rules if rule.overlaps(prefix)]
            serving = [
                rule for rule in in_the_way if rule.target == self._target and rule.covers(prefix)
            ]
            if serving:
                uses_our_rule |= serving[0].is_ours
                continue
            for rule in in_the_way:
                is_replaceable = rule.is_ours and rule.target in (self._target, self._queue)
                if not (is_replaceable and rule.prefix.startswith(prefix)):
                    raise overlap_error(bucket, prefix, rule)
            add.append(NotificationRule.ours(self._target, prefix))
            remove += in_the_way
        return _RuleChanges(add, remove, uses_our_rule or bool(add))

    def _queue_steps(self, buckets_with_our_rules: list[str]) -> Iterator[Step]:
        """Yields the steps that create the queue, and let its buckets or topic send to it."""
        cloud = self._cloud
        queue = self._queue
        topic = self._topic
        found_queue = cloud.find_queue(queue)
        if found_queue is None:
            yield Step(f"create the queue {queue}", partial(cloud.create_queue, queue))
        # Whoever has connected a sender to a queue of their own has seen to its policy too.
        if topic:
            is_connected_by_us = {topic: not self._is_subscribed()}
        else:
            is_connected_by_us = {
                cloud.bucket_arn(bucket): bucket in buckets_with_our_rules
                for bucket in self._prefixes
            }
        grants = found_queue.grants if found_queue else Grants()
        for source, is_ours in is_connected_by_us.items():
            if source not in grants.our_sources and (
                found_queue is None or found_queue.is_ours or is_ours
            ):
                account = arns.account(topic) if topic else cloud.bucket_account
                grants = grants.allowing(queue, source, account)
                grant = partial(cloud.set_queue_grants, queue, grants)
                yield Step(f"let {source} send to the queue", grant)

    def _topic_steps(self, topic: str, buckets_with_our_rules: list[str]) -> Iterator[Step]:
        """Yields the steps that create the topic, let the buckets publish, and subscribe."""
        cloud = self._cloud

        def grant(source: str) -> None:
            grants = cloud.topic_grants(topic) or Grants()
            cloud.set_topic_grants(topic, grants.allowing(topic, source, cloud.bucket_account))

        # Without a rule of ours it may be another account's topic, which we may only subscribe to.
        if buckets_with_our_rules:
            grants = cloud.topic_grants(topic)
            if grants is None and not self._may_create_topic:
                raise IcefeedError(f"{topic} does not exist. Check it, or use --topic new.")
            if grants is None:
                yield Step(f"create the topic {topic}", partial(cloud.create_topic, topic))
            for source in map(cloud.bucket_arn, buckets_with_our_rules):
                if grants is None or source not in grants.our_sources:
                    yield Step(f"let {source} publish to the topic", partial(grant, source))
        if not self._is_subscribed():
            subscribe = partial(cloud.subscribe, topic, self._queue)
            yield Step(f"subscribe the queue to {topic}", subscribe)

    def _is_subscribed(self) -> bool:
        try:
            return self._cloud.is_subscribed(self._target, self._queue)
        except AccessDenied:  # As on another account's topic. Subscribing again changes nothing.
            return False
