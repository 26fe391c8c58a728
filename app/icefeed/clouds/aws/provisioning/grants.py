"""The policy of a queue or topic: who may send to it. Setup's statements are known by their Sid."""

import json
from dataclasses import dataclass
from typing import Any

from icefeed.clouds.aws.provisioning.rules import digest, service_of

_SID_PREFIX = "Icefeed"
_ACTIONS = {"sqs": "sqs:SendMessage", "sns": "sns:Publish"}


@dataclass(frozen=True)
class Grants:
    text: str = ""

    @property
    def statements(self) -> list[dict[str, Any]]:
        found = self._document.get("Statement", [])
        return found if isinstance(found, list) else [found]

    @property
    def our_sources(self) -> list[str]:
        """The buckets and topics that setup let send."""
        return [source for s in self.statements if (source := _our_source(s))]

    def allowing(self, resource: str, source: str, account: str) -> "Grants":
        # A bucket's ARN has no account, so without it whoever next takes the name could send.
        statement = {
            "Sid": _SID_PREFIX + digest(source),
            "Effect": "Allow",
            "Principal": {"Service": f"{service_of(source)}.amazonaws.com"},
            "Action": _ACTIONS[service_of(resource)],
            "Resource": resource,
            "Condition": {
                "ArnEquals": {"aws:SourceArn": source},
                "StringEquals": {"aws:SourceAccount": account},
            },
        }
        return self._with([*self.without(source).statements, statement])

    def without(self, *sources: str) -> "Grants":
        return self._with([s for s in self.statements if _our_source(s) not in sources])

    @property
    def _document(self) -> dict[str, Any]:
        return dict(json.loads(self.text or '{"Version": "2012-10-17"}'))

    def _with(self, statements: list[dict[str, Any]]) -> "Grants":
        """A policy without statements is invalid; the empty text removes it."""
        return Grants(json.dumps(self._document | {"Statement": statements}) if statements else "")


def _our_source(statement: dict[str, Any]) -> str | None:
    source = statement.get("Condition", {}).get("ArnEquals", {}).get("aws:SourceArn")
    is_ours = isinstance(source, str) and statement.get("Sid") == _SID_PREFIX + digest(source)
    return source if is_ours else None
