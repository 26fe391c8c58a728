import json

from botocore.auth import SigV4Auth

from icefeed.storage import aws
from icefeed.storage.access import AwsAccess
from icefeed.storage.lean import LeanClient


def test_a_lean_call_is_signed_and_answered_like_the_sdks_and_is_sent_once(gateway, monkeypatch):
    access = AwsAccess(gateway.endpoint, "eu-west-1", "AKID", "secret", "token")
    url = aws.call("sqs", access, "CreateQueue", QueueName="lean")["QueueUrl"]
    arguments = {"QueueUrl": url, "AttributeNames": ["QueueArn"]}
    signed, canonical_request = [], SigV4Auth.canonical_request

    def watch(signer, request):
        signed.append(canonical_request(signer, request).splitlines())
        return canonical_request(signer, request)

    monkeypatch.setattr(SigV4Auth, "canonical_request", watch)
    by_sdk = aws.call("sqs", access, "GetQueueAttributes", **arguments)
    lean = LeanClient("sqs", access).call("GetQueueAttributes", **arguments)

    assert lean == {"Attributes": by_sdk["Attributes"]}
    _, theirs, ours = gateway.requests
    assert (ours.path, json.loads(ours.body)) == (theirs.path, json.loads(theirs.body))
    headers = [line.split(":", 1) for line in signed[1] if ":" in line]
    assert [ours.headers[name] for name, _ in headers] == [value for _, value in headers]
    for name in ("Host", "Content-Type", "X-Amz-Target", "X-Amz-Security-Token"):
        assert [name.lower(), theirs.headers[name]] in headers
    assert "/eu-west-1/sqs/aws4_request" in ours.headers["Authorization"]
