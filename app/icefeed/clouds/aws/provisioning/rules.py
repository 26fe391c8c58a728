"""A bucket's notification rules. S3 stores them as one document, which is replaced whole."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote_plus, unquote_plus

from icefeed.errors import IcefeedError

Document = Mapping[str, Any]

_ALL_CREATED = "s3:ObjectCreated:*"
_EACH_CREATED = {
    f"s3:ObjectCreated:{way}" for way in ("Put", "Post", "Copy", "CompleteMultipartUpload")
}
_SECTIONS = {
    "sqs": ("QueueConfigurations", "QueueArn"),
    "sns": ("TopicConfigurations", "TopicArn"),
    "lambda": ("LambdaFunctionConfigurations", "LambdaFunctionArn"),
}


def digest(*parts: str) -> str:
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:12]


def service_of(arn: str) -> str:
    return arn.split(":")[2]


@dataclass(frozen=True)
class NotificationRule:
    id: str
    target: str
    prefix: str
    suffix: str = ""
    events: frozenset[str] = frozenset({_ALL_CREATED})

    @classmethod
    def ours(cls, target: str, prefix: str) -> "NotificationRule":
        return cls(f"icefeed-{digest(target, prefix)}", target, prefix)

    @property
    def is_ours(self) -> bool:
        """Only while it is as setup made it."""
        return self == NotificationRule.ours(self.target, self.prefix)

    @property
    def has_every_upload(self) -> bool:
        return _ALL_CREATED in self.events or self.events >= _EACH_CREATED

    def covers(self, prefix: str) -> bool:
        return prefix.startswith(self.prefix) and not self.suffix and self.has_every_upload

    def overlaps(self, prefix: str) -> bool:
        """With a rule for every upload below `prefix`, which S3 would then refuse."""
        shares_event = any(event.startswith("s3:ObjectCreated:") for event in self.events)
        return shares_event and (prefix.startswith(self.prefix) or self.prefix.startswith(prefix))


def rules_in(document: Document) -> list[NotificationRule]:
    return [
        _rule(entry, arn_key)
        for section, arn_key in _SECTIONS.values()
        for entry in document.get(section, ())
    ]


def changed(
    document: Document, add: Iterable[NotificationRule], remove: Iterable[NotificationRule]
) -> dict[str, Any]:
    """Everything else stays as it is, sections that we do not know included."""
    result, removed = dict(document), set(remove)
    for section, arn_key in _SECTIONS.values():
        entries = [e for e in document.get(section, ()) if _rule(e, arn_key) not in removed]
        entries += [
            _entry(rule, arn_key)
            for rule in add
            if _SECTIONS[service_of(rule.target)][0] == section
        ]
        result.pop(section, None)
        result |= {section: entries} if entries else {}
    return result


def overlap(bucket: str, prefix: str, rule: NotificationRule) -> IcefeedError:
    if service_of(rule.target) == "sns" and rule.covers(prefix):
        remedy = f"Share its topic: run this again with --topic {rule.target}."
    elif rule.is_ours and service_of(rule.target) == "sqs":
        remedy = (
            "Another icefeed job made it. Run setup with --topic new for the job with the wider "
            "prefix, then with that topic's ARN for the other."
        )
    else:
        remedy = (
            "Choose a prefix outside it; or point that rule at an SNS topic, subscribe its present "
            "target, and run this again with --topic ARN."
        )
    return IcefeedError(
        f"The rule {rule.id!r} already sends uploads to s3://{bucket}/{rule.prefix}*{rule.suffix} "
        f"to {rule.target}, and S3 refuses a second rule that overlaps it, as one for "
        f"s3://{bucket}/{prefix} would. {remedy} Nothing was changed."
    )


def _rule(entry: Document, arn_key: str) -> NotificationRule:
    filters = entry.get("Filter", {}).get("Key", {}).get("FilterRules", ())
    values = {found["Name"].lower(): unquote_plus(found.get("Value", "")) for found in filters}
    return NotificationRule(
        entry.get("Id", ""),
        entry[arn_key],
        values.get("prefix", ""),
        values.get("suffix", ""),
        frozenset(entry["Events"]),
    )


def _entry(rule: NotificationRule, arn_key: str) -> dict[str, Any]:
    # S3 compares a filter with the key as it stands in an event: form-encoded.
    prefix = {"Name": "prefix", "Value": quote_plus(rule.prefix, safe="/").replace("~", "%7E")}
    filter_ = {"Filter": {"Key": {"FilterRules": [prefix]}}} if rule.prefix else {}
    return {"Id": rule.id, arn_key: rule.target, "Events": sorted(rule.events), **filter_}
