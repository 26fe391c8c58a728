"""Plans the queue and the rule that feeds it. What is there already needs no step."""

from collections.abc import Iterator, Sequence
from functools import partial

from icefeed.clouds.aws.provisioning.cloud import Cloud
from icefeed.clouds.aws.provisioning.grants import Grants
from icefeed.clouds.aws.provisioning.rules import NotificationRule, overlap, rules_in
from icefeed.clouds.aws.provisioning.target import Step, resource_name
from icefeed.errors import AccessDenied, ConfigError, IcefeedError

NEW_TOPIC = "new"


class Setup:
    def __init__(
        self, cloud: Cloud, folders: Sequence[tuple[str, str]], queue: str, topic: str | None
    ) -> None:
        """Each of `folders` is a bucket and a prefix."""
        self._cloud = cloud
        self._queue = queue
        self._prefixes: dict[str, list[str]] = {}
        for bucket, prefix in sorted(folders):  # S3 refuses a rule within another.
            if not prefix.startswith(tuple(known := self._prefixes.setdefault(bucket, []))):
                known.append(prefix)
        self._may_create_topic = topic == NEW_TOPIC
        if self._may_create_topic:  # Named for the folder, so that its next job finds it.
            bucket, prefix = folders[0]
            name = resource_name(bucket, bucket, prefix)
            topic = cloud.arn("sns", cloud.bucket_region(bucket), name)
        self._topic = topic
        self._target = topic or queue

    def steps(self) -> list[Step]:
        """The rules come last, since S3 tries their destination at once."""
        rule_steps, ours = [], []
        for bucket in self._prefixes:
            self._check_target(bucket)
            add, remove, is_ours = self._rule_changes(bucket)
            ours += [bucket] * is_ours
            at = f"s3://{bucket}/"
            changes = [
                f"add a rule that sends uploads to {at}{r.prefix} to {r.target}" for r in add
            ]
            changes += [f"remove the rule for {at}{r.prefix} that it replaces" for r in remove]
            if changes:
                change = partial(self._cloud.change_rules, bucket, add, remove)
                rule_steps.append(Step(", and ".join(changes), change))
        topic_steps = self._for_topic(self._topic, ours) if self._topic else ()
        return [*self._for_queue(ours), *topic_steps, *rule_steps]

    def _check_target(self, bucket: str) -> None:
        if self._queue.endswith(".fifo") or self._target.endswith(".fifo"):
            raise ConfigError("S3 cannot notify a FIFO queue or topic. Use a standard one.")
        if self._target.split(":")[3] != (region := self._cloud.bucket_region(bucket)):
            remedy = "Use one there" if self._topic else "Use a queue there, or add --topic new"
            raise ConfigError(
                f"{bucket} is in {region}, so it cannot notify {self._target}. {remedy}."
            )

    def _rule_changes(
        self, bucket: str
    ) -> tuple[list[NotificationRule], list[NotificationRule], bool]:
        """What to add and remove, and whether a rule that will serve is setup's own."""
        rules = rules_in(self._cloud.notifications(bucket))
        add, remove, is_ours = [], [], False
        for prefix in self._prefixes[bucket]:
            in_the_way = [rule for rule in rules if rule.overlaps(prefix)]
            if serving := [r for r in in_the_way if r.target == self._target and r.covers(prefix)]:
                is_ours |= serving[0].is_ours
                continue
            for rule in in_the_way:
                is_replaceable = rule.is_ours and rule.target in (self._target, self._queue)
                if not (is_replaceable and rule.prefix.startswith(prefix)):
                    raise overlap(bucket, prefix, rule)
            add.append(NotificationRule.ours(self._target, prefix))
            remove += in_the_way
        return add, remove, is_ours or bool(add)

    def _for_queue(self, buckets_with_our_rules: list[str]) -> Iterator[Step]:
        cloud, queue, topic = self._cloud, self._queue, self._topic
        found = cloud.find_queue(queue)
        if found is None:
            yield Step(f"create the queue {queue}", partial(cloud.create_queue, queue))
        # Whoever made the way into their own queue has seen to its policy.
        is_our_way = (
            {topic: not self._is_subscribed()}
            if topic
            else {cloud.bucket_arn(b): b in buckets_with_our_rules for b in self._prefixes}
        )
        grants = found.grants if found else Grants()
        for source, is_ours in is_our_way.items():
            if source not in grants.our_sources and (found is None or found.is_ours or is_ours):
                account = topic.split(":")[4] if topic else cloud.bucket_account
                grants = grants.allowing(queue, source, account)
                grant = partial(cloud.set_queue_grants, queue, grants)
                yield Step(f"let {source} send to the queue", grant)

    def _for_topic(self, topic: str, buckets_with_our_rules: list[str]) -> Iterator[Step]:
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
            subscriptions = self._cloud.subscriptions(self._target)
        except AccessDenied:  # As on another account's topic. Subscribing again changes nothing.
            return False
        return any(subscription.endpoint == self._queue for subscription in subscriptions)
