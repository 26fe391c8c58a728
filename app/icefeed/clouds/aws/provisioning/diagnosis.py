"""What `check --connect` finds out about a queue. It takes no message away."""

from collections.abc import Callable, Iterator

from icefeed.clouds.aws.provisioning import arns
from icefeed.clouds.aws.provisioning.cloud import RETENTION_SECONDS, Cloud, Missing
from icefeed.clouds.aws.provisioning.grants import Grants
from icefeed.clouds.aws.provisioning.rules import rules_in
from icefeed.clouds.aws.provisioning.target import bucket_and_prefix
from icefeed.clouds.aws.sqs import Sqs
from icefeed.commands.check import read_announced
from icefeed.discovery.paths.folder import Folder
from icefeed.discovery.paths.selection import Selection
from icefeed.errors import AccessDenied, IcefeedError
from icefeed.logs import counted
from icefeed.storage.store import Store

_MADE_UP_HANDLE = "icefeed-check"


def diagnose_queue(sqs: Sqs, selection: Selection, store: Store) -> str:
    """Tries each call that a job makes on the queue, and returns a line on what it found.

    Raises one AccessDenied that names every permission that is missing.
    """
    denials = []

    def attempt(call: Callable[[], object]) -> None:
        try:
            call()
        except AccessDenied as denial:
            denials.append(str(denial))

    attributes: dict[str, str] = {}
    attempt(lambda: attributes.update(sqs.attributes("All")))
    # Permission is checked before the handle, so a made-up handle is enough to try these.
    attempt(lambda: sqs.ack([_MADE_UP_HANDLE]))
    attempt(lambda: sqs.extend([(_MADE_UP_HANDLE, 0)]))
    if not attributes.get("RedrivePolicy"):
        attempt(lambda: read_announced(sqs, selection, store))
    if denials:
        raise AccessDenied(" ".join(denials))
    waiting = counted(int(attributes.get("ApproximateNumberOfMessages", 0)), "message")
    return "; ".join([f"{sqs.url.text} can be consumed, and holds {waiting}", *_notes(attributes)])


def diagnose_rule(sqs: Sqs, selection: Selection, cloud: Cloud) -> str:
    """Returns a line on the rules that announce the feed's folders. Raises if one has none."""
    if not selection.folders:
        return "not checked, because the config names no bucket; source.queue.include would"
    attributes = sqs.attributes("QueueArn", "Policy")
    grants = Grants(attributes.get("Policy", ""))
    try:
        return "; ".join(
            _diagnose_folder(folder, attributes["QueueArn"], grants, cloud)
            for folder in selection.folders
        )
    except Missing:
        if not selection.is_guessing:
            raise
        return "not checked, because the bucket of source.file.path does not exist"


def _notes(attributes: dict[str, str]) -> Iterator[str]:
    if attributes.get("RedrivePolicy"):
        yield (
            "sqs:ReceiveMessage was not tried, because each delivery counts towards its "
            "dead-letter queue, which only a backfill makes up for"
        )
    retention = int(attributes.get("MessageRetentionPeriod", RETENTION_SECONDS))
    if retention < RETENTION_SECONDS:
        yield f"it drops messages after {retention / 86400:.3g} days, where 14 are possible"


def _diagnose_folder(folder: Folder, queue: str, grants: Grants, cloud: Cloud) -> str:
    bucket, prefix = bucket_and_prefix(folder)
    try:
        document = cloud.notifications(bucket)
        overlapping = [rule for rule in rules_in(document) if rule.overlaps(prefix)]
        rules = [rule for rule in overlapping if _reaches(rule.target, queue, cloud)]
    except AccessDenied as denial:  # The job itself needs no such permission.
        return f"not checked for {folder.prefix}: {str(denial).rstrip('.')}"
    if covering := next((rule for rule in rules if rule.covers(prefix)), None):
        return f"{covering.id!r} sends the uploads to {folder.prefix}"
    if rules:
        parts = ", ".join(
            f"{rule.prefix}*{rule.suffix} ({', '.join(sorted(rule.events))})" for rule in rules
        )
        return f"only some uploads to {folder.prefix} are sent: {parts}"
    policy = grants.text
    has_our_topic = any(arns.service(source) == "sns" for source in grants.our_sources)
    admits_other_topic = ":sns:" in policy and not has_our_topic
    uses_eventbridge = "EventBridgeConfiguration" in document or "events.amazonaws.com" in policy
    if uses_eventbridge or admits_other_topic:
        return f"{bucket} has none for this queue, which EventBridge or a topic may feed instead"
    raise IcefeedError(
        f"No notification rule of {bucket} sends the uploads to {folder.prefix} to {queue}. Run "
        "`icefeed aws setup`."
    )


def _reaches(target: str, queue: str, cloud: Cloud) -> bool:
    """Whether a rule's target is the queue, or a topic to which the queue is subscribed."""
    if arns.service(target) == "sns":
        return cloud.is_subscribed(target, queue)
    return target == queue
