"""Parses a queue's URL for its cloud, region and endpoint, none of which boto3 takes from it."""

import re
from dataclasses import dataclass
from urllib.parse import urlsplit

_AWS_DOMAINS = (
    *("amazonaws.com", "amazonaws.com.cn", "amazonaws.eu", "api.aws"),
    *("amazonwebservices.com.cn", "amazonwebservices.eu"),
    *("c2s.ic.gov", "aws.ic.gov", "sc2s.sgov.gov", "aws.scloud", "csp.hci.ic.gov"),
    *("cloud.adc-e.uk", "cloud-aws.adc-e.uk", "aws.hci.ic.gov"),
)
_REGION = r"[a-z]+(?:-[a-z]+)+-\d+"
_REGION_IN_HOST = re.compile(rf"(?:^|\.)sqs(?:-fips)?\.({_REGION})\.|^({_REGION})\.queue\.")
_OLDEST_HOST = "queue.amazonaws.com"
_SUBSCRIPTION = re.compile(r"projects/[^/\s]+/subscriptions/[^/\s]+")
_ON_AZURE = re.compile(r"https?://[\w.-]+\.queue\.[\w.-]+(:\d+)?/[a-z0-9-]+/?")
_ANY_OTHER = re.compile(r"https?://[^/\s@\[]+(/[^/\s?#]+){2,}/?")


def is_aws(url: str) -> bool:
    """Whether the URL's host is AWS's own, and not an emulator's or another vendor's."""
    host = urlsplit(url).hostname or ""
    return any(host.endswith(f".{domain}") for domain in _AWS_DOMAINS)


@dataclass(frozen=True)
class QueueUrl:
    """The address of an SQS queue, a Pub/Sub subscription or an Azure queue."""

    text: str

    def may_announce(self, cloud: str) -> bool:
        """Whether the queue may announce files of that cloud. An emulator's fits S3 and Azure."""
        if _SUBSCRIPTION.fullmatch(self.text):
            return cloud == "gcs"
        if _ON_AZURE.fullmatch(self.text):
            return cloud == "azure"
        return cloud == "s3" or (cloud == "azure" and not is_aws(self.text))

    @property
    def name(self) -> str:
        return self._segments[-1]

    @property
    def account(self) -> str:
        return self._segments[-2]

    @property
    def region(self) -> str | None:
        if self._host == _OLDEST_HOST:
            return "us-east-1"
        match = _REGION_IN_HOST.search(self._host)
        return (match[1] or match[2]) if match else None

    @property
    def own_endpoint(self) -> str | None:
        """The endpoint in the URL, or None where the SDK's usual one for the region serves."""
        labels = self._host.split(".")
        is_ordinary = "queue" in labels[:2] or (labels[0] == "sqs" and "api" not in labels)
        if is_aws(self.text) and is_ordinary:
            return None
        parts = urlsplit(self.text)
        return f"{parts.scheme}://{parts.netloc}"

    @property
    def is_placeholder(self) -> bool:
        """Whether the URL still has a blank to fill in, such as `{queue_name}`."""
        return bool(re.search(r"[{<]", self.text))

    @property
    def _host(self) -> str:
        return urlsplit(self.text).hostname or ""

    @property
    def _segments(self) -> list[str]:
        return urlsplit(self.text).path.split("/")


def parse_queue_url(text: str) -> QueueUrl:
    if not any(form.fullmatch(text) for form in (_SUBSCRIPTION, _ON_AZURE, _ANY_OTHER)):
        raise ValueError(
            "must be the queue's URL, not its name or ARN: "
            "https://sqs.eu-central-1.amazonaws.com/123456789012/orders, "
            "https://account.queue.core.windows.net/orders or projects/P/subscriptions/orders."
        )
    return QueueUrl(text.rstrip("/"))
