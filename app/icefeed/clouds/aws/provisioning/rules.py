"""A bucket's notification rules. S3 stores them as one document, which is replaced whole."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote_plus, unquote_plus

from icefeed.clouds.aws.provisioning import arns
from icefeed.errors import IcefeedError

Document = Mapping[str, Any]
"""A bucket's notification configuration, or a part of it, as the SDK gives it."""

_ALL_CREATED = "s3:ObjectCreated:*"
_EACH_CREATED = {
    f"s3:ObjectCreated:{way}" for way in ("Put", "Post", "Copy", "CompleteMultipartUpload")
}
_SECTIONS = {
    "sqs": ("QueueConfigurations", "QueueArn"),
    "sns": ("TopicConfigurations", "TopicArn"),
    "lambda": ("LambdaFunctionConfigurations", "LambdaFunctionArn"),
}
"""For each service that a rule may notify: its list in the document, and the key of its ARN."""


def digest(*parts: str) -> str:
    """Returns a short hash, for names that a later run must arrive at again."""
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:12]


@dataclass(frozen=True)
class NotificationRule:
    """A rule that sends the events of some keys to the ARN `target`."""

    id: str
    target: str
    prefix: str
    suffix: str = ""
    events: frozenset[str] = frozenset({_ALL_CREATED})

    @classmethod
    def ours(cls, target: str, prefix: str) -> "NotificationRule":
        """Returns the rule that setup makes for this target and prefix."""
        return cls(f"icefeed-{digest(target, prefix)}", target, prefix)

    @property
    def is_ours(self) -> bool:
        """Whether setup made the rule, and nobody has changed it since."""
        return self == NotificationRule.ours(self.target, self.prefix)

    @property
    def has_every_upload(self) -> bool:
        return _ALL_CREATED in self.events or self.events >= _EACH_CREATED

    def covers(self, prefix: str) -> bool:
        """Whether the rule announces every upload below the prefix."""
        return prefix.startswith(self.prefix) and not self.suffix and self.has_every_upload

    def overlaps(self, prefix: str) -> bool:
        """Whether this rule would make S3 refuse another for every upload below the prefix."""
        shares_event = any(event.startswith("s3:ObjectCreated:") for event in self.events)
        return shares_event and (prefix.startswith(self.prefix) or self.prefix.startswith(prefix))


def rules_in(document: Document) -> list[NotificationRule]:
    return [
        _parse_rule(entry, arn_key)
        for section, arn_key in _SECTIONS.values()
        for entry in document.get(section, ())
    ]


def with_changed_rules(
    document: Document, add: Iterable[NotificationRule], remove: Iterable[NotificationRule]
) -> dict[str, Any]:
    """Returns the document with rules removed and added.

    Everything else stays as it is, sections that we do not know included.
    """
    result = dict(document)
    removed = set(remove)
    for section, arn_key in _SECTIONS.values():
        entries = [
            entry
            for entry in document.get(section, ())
            if _parse_rule(entry, arn_key) not in removed
        ]
        entries += [
            _to_entry(rule, arn_key)
            for rule in add
            if _SECTIONS[arns.service(rule.target)][0] == section
        ]
        result.pop(section, None)
        if entries:
            result[section] = entries
    return result


def overlap_error(bucket: str, prefix: str, rule: NotificationRule) -> IcefeedError:
    """Returns the error for a rule that stands in the way of one for this prefix."""
    if arns.service(rule.target) == "sns" and rule.covers(prefix):
        remedy = f"Share its topic: run this again with --topic {rule.target}."
    elif rule.is_ours and arns.service(rule.target) == "sqs":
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


def _parse_rule(entry: Document, arn_key: str) -> NotificationRule:
    filters = entry.get("Filter", {}).get("Key", {}).get("FilterRules", ())
    values = {
        filter_["Name"].lower(): unquote_plus(filter_.get("Value", "")) for filter_ in filters
    }
    return NotificationRule(
        entry.get("Id", ""),
        entry[arn_key],
        values.get("prefix", ""),
        values.get("suffix", ""),
        frozenset(entry["Events"]),
    )


def _to_entry(rule: NotificationRule, arn_key: str) -> dict[str, Any]:
    # S3 compares a filter with the key as it stands in an event: form-encoded.
    prefix = {"Name": "prefix", "Value": quote_plus(rule.prefix, safe="/").replace("~", "%7E")}
    filter_ = {"Filter": {"Key": {"FilterRules": [prefix]}}} if rule.prefix else {}
    return {"Id": rule.id, arn_key: rule.target, "Events": sorted(rule.events), **filter_}
