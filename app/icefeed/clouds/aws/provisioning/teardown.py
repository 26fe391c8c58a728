"""Plans the removal of what setup made, and of nothing else.

The queue's policy names the buckets and topics that setup connected, so the queue goes last: a
teardown that is cut short can then be run again.
"""

from collections.abc import Iterable, Iterator
from functools import partial

from icefeed.clouds.aws.provisioning import arns
from icefeed.clouds.aws.provisioning.cloud import Cloud, FoundQueue, Missing
from icefeed.clouds.aws.provisioning.rules import NotificationRule, rules_in
from icefeed.clouds.aws.provisioning.target import Step
from icefeed.logs import counted, log


def teardown_steps(cloud: Cloud, queue: str, buckets: Iterable[str]) -> list[Step]:
    """Returns the steps that remove the queue with this ARN, its rules and its subscriptions.

    `buckets` are those in the config, which still tell where to look if the queue is gone.
    """
    found_queue = cloud.find_queue(queue)
    sources = found_queue.grants.our_sources if found_queue else []
    all_buckets = {
        *buckets,
        *(arns.name(source) for source in sources if arns.service(source) == "s3"),
    }
    topics = {source for source in sources if arns.service(source) == "sns"}
    if found_queue is None:
        topics = _topics_between(cloud, all_buckets, queue)
    steps = list(_rule_steps(cloud, all_buckets, queue))
    for topic in sorted(topics):
        steps += _topic_steps(cloud, topic, queue)
    if found_queue:
        steps += _queue_steps(cloud, queue, found_queue)
    return steps


def _topics_between(cloud: Cloud, buckets: Iterable[str], queue: str) -> set[str]:
    """Returns the topics that setup's rules notify, and to which the queue is subscribed."""
    targets = {rule.target for bucket in buckets for rule in _our_rules(cloud, bucket)}
    return {
        target
        for target in targets
        if arns.service(target) == "sns" and cloud.is_subscribed(target, queue)
    }


def _rule_steps(cloud: Cloud, buckets: Iterable[str], target: str) -> Iterator[Step]:
    for bucket in sorted(buckets):
        for rule in _our_rules(cloud, bucket):
            if rule.target == target:
                remove = partial(cloud.change_rules, bucket, add=[], remove=[rule])
                yield Step(f"remove the rule for s3://{bucket}/{rule.prefix}", remove)


def _topic_steps(cloud: Cloud, topic: str, queue: str) -> Iterator[Step]:
    subscriptions = cloud.subscriptions(topic)
    for subscription in subscriptions:
        if subscription.endpoint == queue:
            unsubscribe = partial(cloud.unsubscribe, topic, subscription)
            yield Step(f"unsubscribe the queue from {topic}", unsubscribe)
    if arns.account(topic) != arns.account(queue):
        return  # Another account's topic is its owner's to tidy.
    others = [subscription for subscription in subscriptions if subscription.endpoint != queue]
    # Another queue may be another job's, and anyone on setup's own topic came for these events.
    if any(other.protocol == "sqs" for other in others) or (others and cloud.is_our_topic(topic)):
        log.info("%s and its rule stay, for %s.", topic, counted(len(others), "other subscriber"))
        return
    grants = cloud.topic_grants(topic)
    if grants is None:
        return
    yield from _rule_steps(cloud, map(arns.name, grants.our_sources), topic)
    if cloud.is_our_topic(topic):
        yield Step(f"delete the topic {topic}", partial(cloud.delete_topic, topic))
    elif grants.our_sources:
        revoke = partial(cloud.set_topic_grants, topic, grants.without(*grants.our_sources))
        yield Step(f"take setup's statements out of the policy of {topic}", revoke)


def _queue_steps(cloud: Cloud, queue: str, found_queue: FoundQueue) -> Iterator[Step]:
    grants = found_queue.grants
    if found_queue.is_ours:
        waiting = int(found_queue.attributes.get("ApproximateNumberOfMessages", 0))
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
