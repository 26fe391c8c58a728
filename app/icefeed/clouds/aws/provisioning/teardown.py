"""Plans the removal of what setup made, and of nothing else.

The queue's policy names the buckets and topics that setup connected, so the queue goes last: a
teardown that is cut short can then be run again.
"""

from collections.abc import Iterable, Iterator
from functools import partial

from icefeed.clouds.aws.provisioning.cloud import Cloud, FoundQueue, Missing
from icefeed.clouds.aws.provisioning.rules import NotificationRule, rules_in, service_of
from icefeed.clouds.aws.provisioning.target import Step
from icefeed.logs import counted, log


def teardown_steps(cloud: Cloud, queue: str, buckets: Iterable[str]) -> list[Step]:
    """`buckets` are the config's, which still tell where to look if the queue is gone."""
    found = cloud.find_queue(queue)
    sources = found.grants.our_sources if found else []
    named = {*buckets, *(_bucket(source) for source in sources if service_of(source) == "s3")}
    topics = {source for source in sources if service_of(source) == "sns"}
    if found is None:
        targets = {rule.target for bucket in named for rule in _our_rules(cloud, bucket)}
        topics = {
            target
            for target in targets
            if service_of(target) == "sns"
            and any(s.endpoint == queue for s in cloud.subscriptions(target))
        }
    steps = list(_for_rules(cloud, named, queue))
    for topic in sorted(topics):
        steps += _for_topic(cloud, topic, queue)
    return steps + (list(_for_queue(cloud, queue, found)) if found else [])


def _for_rules(cloud: Cloud, buckets: Iterable[str], target: str) -> Iterator[Step]:
    for bucket in sorted(buckets):
        for rule in _our_rules(cloud, bucket):
            if rule.target == target:
                remove = partial(cloud.change_rules, bucket, [], [rule])
                yield Step(f"remove the rule for s3://{bucket}/{rule.prefix}", remove)


def _for_topic(cloud: Cloud, topic: str, queue: str) -> Iterator[Step]:
    subscriptions = cloud.subscriptions(topic)
    for ours in (s for s in subscriptions if s.endpoint == queue):
        yield Step(f"unsubscribe the queue from {topic}", partial(cloud.unsubscribe, topic, ours))
    if topic.split(":")[4] != queue.split(":")[4]:
        return  # Another account's topic is its owner's to tidy.
    others = [subscription for subscription in subscriptions if subscription.endpoint != queue]
    # Another queue may be another job's, and anyone on setup's own topic came for these events.
    if any(s.protocol == "sqs" for s in others) or (others and cloud.is_our_topic(topic)):
        log.info("%s and its rule stay, for %s.", topic, counted(len(others), "other subscriber"))
        return
    if (grants := cloud.topic_grants(topic)) is None:
        return
    yield from _for_rules(cloud, map(_bucket, grants.our_sources), topic)
    if cloud.is_our_topic(topic):
        yield Step(f"delete the topic {topic}", partial(cloud.delete_topic, topic))
    elif grants.our_sources:
        revoke = partial(cloud.set_topic_grants, topic, grants.without(*grants.our_sources))
        yield Step(f"take setup's statements out of the policy of {topic}", revoke)


def _for_queue(cloud: Cloud, queue: str, found: FoundQueue) -> Iterator[Step]:
    grants = found.grants
    if found.is_ours:
        waiting = int(found.attributes.get("ApproximateNumberOfMessages", 0))
        loss = f" and its {counted(waiting, 'message')} (a listing or backfill finds their files)"
        delete = partial(cloud.delete_queue, queue)
        yield Step(f"delete the queue {queue}{loss if waiting else ''}", delete)
        return
    log.info("%s stays, because setup did not create it.", queue)
    if grants.our_sources:
        revoke = partial(cloud.set_queue_grants, queue, grants.without(*grants.our_sources))
        yield Step(f"take setup's statements out of the policy of {queue}", revoke)


def _our_rules(cloud: Cloud, bucket: str) -> list[NotificationRule]:
    try:
        return [rule for rule in rules_in(cloud.notifications(bucket)) if rule.is_ours]
    except Missing:  # The rules went with their bucket.
        return []


def _bucket(arn: str) -> str:
    return arn.rpartition(":")[2]
