"""The policy of a queue or topic: who may send to it. Setup's statements are known by their Sid."""

import json
from dataclasses import dataclass
from typing import Any

from icefeed.clouds.aws.provisioning import arns
from icefeed.clouds.aws.provisioning.rules import digest

_SID_PREFIX = "Icefeed"
_ACTIONS = {"sqs": "sqs:SendMessage", "sns": "sns:Publish"}


@dataclass(frozen=True)
class Grants:
    """A queue's or topic's policy, as JSON text. It is empty if there is no policy."""

    text: str = ""

    @property
    def statements(self) -> list[dict[str, Any]]:
        statements = self._document.get("Statement", [])
        return statements if isinstance(statements, list) else [statements]

    @property
    def our_sources(self) -> list[str]:
        """The ARNs of the buckets and topics that setup has allowed to send."""
        return list(filter(None, map(_our_source, self.statements)))

    def allowing(self, resource: str, source: str, account: str) -> "Grants":
        """Returns the policy with a statement that lets `source`, in that account, send."""
        # A bucket's ARN has no account, so without it whoever next takes the name could send.
        statement = {
            "Sid": _SID_PREFIX + digest(source),
            "Effect": "Allow",
            "Principal": {"Service": f"{arns.service(source)}.amazonaws.com"},
            "Action": _ACTIONS[arns.service(resource)],
            "Resource": resource,
            "Condition": {
                "ArnEquals": {"aws:SourceArn": source},
                "StringEquals": {"aws:SourceAccount": account},
            },
        }
        return self._with_statements([*self.without(source).statements, statement])

    def without(self, *sources: str) -> "Grants":
        """Returns the policy without setup's statements for these sources."""
        return self._with_statements([s for s in self.statements if _our_source(s) not in sources])

    @property
    def _document(self) -> dict[str, Any]:
        return dict(json.loads(self.text or '{"Version": "2012-10-17"}'))

    def _with_statements(self, statements: list[dict[str, Any]]) -> "Grants":
        if not statements:  # Such a policy is invalid. The empty text removes it.
            return Grants("")
        return Grants(json.dumps(self._document | {"Statement": statements}))


def _our_source(statement: dict[str, Any]) -> str | None:
    """Returns the ARN that the statement lets send, or None if setup did not write it."""
    source = statement.get("Condition", {}).get("ArnEquals", {}).get("aws:SourceArn")
    is_ours = isinstance(source, str) and statement.get("Sid") == _SID_PREFIX + digest(source)
    return source if is_ours else None
