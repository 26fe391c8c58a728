"""`icefeed aws` and `check --connect`, against moto."""

import json

import boto3
import pytest

from icefeed.clouds.aws.notifications import parse_notification
from icefeed.config.feeds import load_feeds
from tests.support import notifications as n
from tests.support.configs import load_settings

OTHERS_RULE = {
    "Id": "theirs",
    "QueueArn": "arn:aws:sqs:us-east-1:123456789012:theirs",
    "Events": ["s3:ObjectCreated:Put"],
    "Filter": {"Key": {"FilterRules": [{"Name": "prefix", "Value": "images/"}]}},
}
ROLE = "arn:aws:iam::222222222222:role/reader"


class Account:
    """An account on moto with one bucket, and the command line to run against it."""

    def __init__(self, icefeed, gateway, moto, bucket, folder):
        self.s3, self.sqs, self.sns = (
            boto3.client(service, endpoint_url=moto) for service in ("s3", "sqs", "sns")
        )
        self.icefeed = icefeed
        self.gateway = gateway
        self.bucket = bucket
        self.folder = folder

    def job(self, name="orders", *lines):
        """Writes a config with these further lines, and returns its path."""
        conf = self.folder / f"{name}.conf"
        conf.write_text(f"""
            source.file {{ format = csv, header = true, path = "s3a://{self.bucket}/in" }}
            source.schema = infer
            destination {{ table = {name}, warehouse = "{self.folder}/warehouse" }}
            aws.endpoint = "{self.gateway.endpoint}"
            source.queue = null
            {chr(10).join(lines)}
        """)
        return conf

    def aws(self, command, conf, *flags, status=0):
        """Runs `icefeed aws`, and returns its output or, if it is to fail, its log."""
        exit_status, out, err = self.icefeed("aws", command, conf, *flags)
        assert exit_status == status, err
        return out if status == 0 else err

    def set_up(self, conf, *flags):
        """Runs setup, pastes the printed lines into the config, and returns the queue's URL."""
        conf.write_text(conf.read_text() + self.aws("setup", conf, *flags))
        return load_settings(conf).source.queue.url.text

    def put_rules(self, **sections):
        self.s3.put_bucket_notification_configuration(
            Bucket=self.bucket, NotificationConfiguration=sections
        )

    def rules(self):
        reply = self.s3.get_bucket_notification_configuration(Bucket=self.bucket)
        return {key: value for key, value in reply.items() if key != "ResponseMetadata"}

    def attributes(self, url):
        return self.sqs.get_queue_attributes(QueueUrl=url, AttributeNames=["All"])["Attributes"]

    def everything(self):
        """Returns all that setup or teardown could change."""
        queues = self.sqs.list_queues().get("QueueUrls", [])
        topics = [topic["TopicArn"] for topic in self.sns.list_topics()["Topics"]]
        policies = [self.attributes(url).get("Policy") or "{}" for url in queues]
        policies += [
            self.sns.get_topic_attributes(TopicArn=t)["Attributes"]["Policy"] for t in topics
        ]
        subscriptions = self.sns.list_subscriptions()["Subscriptions"]
        return queues, topics, list(map(json.loads, policies)), subscriptions, self.rules()

    def pending(self, url, *keys):
        """Uploads these keys, and returns the keys that the queue then announces."""
        for key in keys:
            self.s3.put_object(Bucket=self.bucket, Key=key, Body="id\n1\n")
        messages = self.sqs.receive_message(QueueUrl=url, MaxNumberOfMessages=10)["Messages"]
        return [e.key for message in messages for e in parse_notification(message["Body"]).events]


@pytest.fixture
def account(icefeed, gateway, moto, bucket, tmp_path):
    return Account(icefeed, gateway, moto, bucket, tmp_path)


def test_setup_makes_a_queue_and_a_rule_once_and_teardown_removes_only_those(account):
    account.put_rules(QueueConfigurations=[OTHERS_RULE])
    before = account.everything()
    conf = account.job()
    assert "Would create the queue" in account.aws("setup", conf, "--dry-run")
    assert account.everything() == before
    lines = account.aws("setup", conf)
    made = account.everything()
    assert account.aws("setup", conf) == lines
    url = account.set_up(conf)
    account.aws("setup", conf)
    assert account.everything() == made

    queue = load_settings(conf).source.queue
    attributes = account.attributes(url)
    assert (queue.header, queue.backfill.path) == (True, f"s3a://{account.bucket}/in")
    assert attributes["MessageRetentionPeriod"] == str(14 * 86400)
    (statement,) = json.loads(attributes["Policy"])["Statement"]
    assert statement["Condition"] == {
        "ArnEquals": {"aws:SourceArn": f"arn:aws:s3:::{account.bucket}"},
        "StringEquals": {"aws:SourceAccount": "123456789012"},
    }
    assert OTHERS_RULE in account.rules()["QueueConfigurations"]
    assert account.pending(url, "in/a", "in2/b") == ["in/a"]

    assert "Would delete the queue" in account.aws("teardown", conf, "--dry-run")
    for _ in range(2):
        account.aws("teardown", conf)
        assert account.everything() == before


def test_sections_that_setup_does_not_use_are_written_back(account):
    bridge = b"<EventBridgeConfiguration/></NotificationConfiguration>"  # moto forgets it.
    account.put_rules(QueueConfigurations=[OTHERS_RULE])
    account.gateway.edit = lambda _, body: body.replace(b"</NotificationConfiguration>", bridge)
    account.aws("setup", account.job())
    (put,) = (request for request in account.gateway.requests if request.method == "PUT")
    assert b"EventBridgeConfiguration" in put.body


@pytest.mark.parametrize(
    ("path", "value"), [("dt=1/a b", "dt%3D1/a+b/"), ("in/~x_*.csv", "in/%7Ex_")]
)
def test_the_filter_is_the_encoded_start_of_the_path(account, path, value):
    account.aws("setup", account.job(), "--path", f"s3://{account.bucket}/{path}")
    (rule,) = account.rules()["QueueConfigurations"]
    assert rule["Filter"]["Key"]["FilterRules"] == [{"Name": "prefix", "Value": value}]


@pytest.mark.parametrize("path", ["", "images", "images/new"])
def test_an_overlap_is_explained_and_nothing_is_made(account, path):
    account.put_rules(QueueConfigurations=[OTHERS_RULE])
    before = account.everything()
    error = account.aws("setup", account.job(), "--path", f"s3://{account.bucket}/{path}", status=1)
    assert "The rule 'theirs' already sends uploads to" in error
    assert "--topic" in error
    assert account.everything() == before


def test_two_jobs_share_a_prefix_through_a_topic(account):
    before = account.everything()
    first = account.job("first")
    second = account.job("second")
    account.set_up(first)
    assert "--topic new" in account.aws("setup", second, status=1)
    urls = [account.set_up(conf, "--topic", "new") for conf in (first, second, second)]
    assert list(account.rules()) == ["TopicConfigurations"]
    assert account.pending(urls[0], "in/a") == account.pending(urls[1]) == ["in/a"]
    assert "sends the uploads to" in account.icefeed("check", first, "--connect")[1]

    account.aws("teardown", first)
    assert account.pending(urls[1], "in/b") == ["in/b"]
    account.aws("teardown", second)
    assert account.everything() == before


@pytest.mark.parametrize("through_topic", [False, True])
def test_a_queue_and_topic_of_the_users_own_outlive_teardown_unchanged(account, through_topic):
    theirs = {"Version": "2012-10-17", "Statement": [{"Sid": "Theirs", "Effect": "Deny"}]}
    url = account.sqs.create_queue(
        QueueName=account.bucket, Attributes={"Policy": json.dumps(theirs)}
    )["QueueUrl"]
    topic = account.sns.create_topic(Name=account.bucket)["TopicArn"]
    before = account.everything()
    conf = account.job("orders", f'source.queue.URL = "{url}"')
    flags = ["--topic", topic] if through_topic else []
    account.aws("setup", conf, *flags)
    assert account.pending(url, "in/a") == ["in/a"]
    assert len(json.loads(account.attributes(url)["Policy"])["Statement"]) == 2
    account.aws("teardown", conf)
    assert account.everything() == before


@pytest.mark.parametrize("flags", [[], ["--topic", "new"]])
def test_teardown_finds_the_rule_of_a_queue_that_was_deleted_by_hand(account, flags):
    before = account.everything()
    conf = account.job()
    account.sqs.delete_queue(QueueUrl=account.set_up(conf, *flags))
    account.aws("teardown", conf)
    assert account.everything() == before


def test_a_setup_that_lacked_a_permission_names_it_and_can_be_finished(account):
    conf = account.job()
    account.gateway.refuse = lambda request: request.method == "PUT" and "AccessDenied"
    assert "Grant s3:PutBucketNotification" in account.aws("setup", conf, status=1)
    account.gateway.refuse = lambda _: None
    assert account.pending(account.set_up(conf), "in/a") == ["in/a"]


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (["--set", "source.file.path=null"], 2, "--path s3://bucket/prefix/"),
        (["--path", "/in"], 2, "--path: must be on S3"),
        (["--path", "s3://no-such-bucket/in"], 1, "no-such-bucket does not exist"),
        (["--topic", "mine"], 2, "Or write new."),
        (["--topic", "arn:aws:sns:us-east-1:123456789012:none"], 1, "use --topic new"),
        (["--set", "source.queue.region=eu-west-1"], 2, "is in us-east-1, so it cannot notify"),
        (["--set", "source.queue.URL=http://127.0.0.1:9/1/q.fifo"], 2, "FIFO"),
    ],
)
def test_setup_refuses_what_cannot_work(account, flags, status, message):
    conf = account.job()
    endpoint = ("--set", f"source.queue.endpoint={account.gateway.endpoint}")
    before = account.everything()
    assert message in account.aws("setup", conf, *flags, *endpoint, status=status)
    assert account.everything() == before


def test_setup_waits_for_a_new_queue_and_for_its_rule_to_show(account):
    gateway = account.gateway
    lags = {"CreateQueue": 0, "NotificationConfiguration": 0}

    def is_lagging(after):
        made = any(after in f"{r.headers}{r.body}" for r in gateway.requests[:-1])
        if made:
            lags[after] += 1
        return made and lags[after] == 1

    gateway.refuse = lambda r: (
        r.service == "sqs" and is_lagging("CreateQueue") and "QueueDoesNotExist"
    )
    empty = b"<NotificationConfiguration/>"
    gateway.edit = lambda r, body: (
        empty if "?notification" in r.path and is_lagging("NotificationConfiguration") else body
    )
    assert account.pending(account.set_up(account.job()), "in/a") == ["in/a"]
    assert min(lags.values()) > 1


def test_another_accounts_topic_need_only_allow_subscribing(account):
    topic = account.sns.create_topic(Name=account.bucket)["TopicArn"]
    account.put_rules(TopicConfigurations=[{"TopicArn": topic, "Events": ["s3:ObjectCreated:*"]}])
    account.gateway.refuse = lambda r: (
        r.service == "sns" and b"=Subscribe" not in r.body and "AuthorizationError"
    )
    assert account.pending(account.set_up(account.job(), "--topic", topic), "in/a") == ["in/a"]


def granted(text):
    return {s["Sid"]: (s["Action"], s["Resource"]) for s in json.loads(text)["Statement"]}


def test_the_policy_for_a_listing_is_held_to_its_folder(account):
    text = account.aws("policy", account.job(), "--path", r"s3://b/a\*$/**/*.csv")
    assert granted(text) == {
        "ReadSource": (["s3:GetObject"], ["arn:aws:s3:::b/a${*}${$}/*"]),
        "ListSource": (["s3:ListBucket"], ["arn:aws:s3:::b"]),
    }
    assert '"s3:prefix"' in text


def test_the_policy_grants_each_feed_its_own_way_of_clearing(account):
    actions = {"m": 'move, to = "s3://old/m/"', "d": "delete", "t": "tag", "k": "keep"}
    feeds = (
        f'feeds.{name} {{ source.file.path = "s3://b/{name}/", destination.table = {name}\n'
        f"source.after_load {{ action = {action} }} }}"
        for name, action in actions.items()
    )
    found = granted(account.aws("policy", account.job("unused", *feeds)))
    assert found["DeleteLoaded"] == (["s3:DeleteObject"], ["arn:aws:s3:::b/d/*"])
    assert found["MoveLoaded"] == (
        ["s3:DeleteObject", "s3:GetObjectTagging"],
        ["arn:aws:s3:::b/m/*"],
    )
    assert ("s3:PutObjectTagging" in found["TagLoaded"][0], found["TagLoaded"][1]) == (
        True,
        ["arn:aws:s3:::b/t/*"],
    )
    assert ("s3:PutObject" in found["WriteArchive"][0], found["WriteArchive"][1]) == (
        True,
        ["arn:aws:s3:::old/m/*"],
    )
    assert found["ListArchive"] == (["s3:ListBucket"], ["arn:aws:s3:::old"])


def test_what_setup_prints_goes_with_deliveries(account):
    conf = account.job("orders", 'source.delivery.folder = "dt=*"')
    conf.write_text(conf.read_text() + account.aws("setup", conf))
    assert account.icefeed("check", conf, "--connect")[0] == 0


def test_the_policy_for_an_access_point_and_a_directory_bucket(account):
    point = "arn:aws:s3:eu-west-1:123456789012:accesspoint/lake"
    conf = account.job("orders", 'destination.location = "s3://fast--euw1-az1--x-s3/t"')
    assert granted(account.aws("policy", conf, "--path", f"s3://{point}/in/")) == {
        "ReadSource": (["s3:GetObject"], [f"{point}/object/in/*"]),
        "ListSource": (["s3:ListBucket"], [point]),
        "WriteTablesSession": (
            ["s3express:CreateSession"],
            ["arn:aws:s3express:*:*:bucket/fast--euw1-az1--x-s3"],
        ),
    }
    assert "by its ARN" in account.aws("policy", conf, "--path", "s3://a-1b-s3alias/in", status=2)


def test_the_policy_for_a_queue_behind_a_role(account):
    key = "arn:aws-cn:kms:cn-north-1:222222222222:key/1"
    conf = account.job(
        "orders",
        'source.queue.URL = "https://sqs.cn-north-1.amazonaws.com.cn/222222222222/q"',
        'source.queue.include = "s3://b/in/"',
        f'aws {{ role_arn = "{ROLE}", external_id = only-we-know, kms_keys = ["{key}"] }}',
        'destination.location = "s3://lake/t"',
    )
    status, out, err = account.icefeed("aws", "policy", conf)
    found = granted(out)
    assert (status, list(found)) == (0, ["ReadSource", "ListSource", "ConsumeQueue", "Decrypt"])
    assert found["ReadSource"][1] == ["arn:aws-cn:s3:::b/in/*"]
    assert found["ConsumeQueue"][1] == ["arn:aws-cn:sqs:cn-north-1:222222222222:q"]
    own = granted(err.rpartition("own identity: ")[2])
    assert own["AssumeRole"] == (["sts:AssumeRole"], [ROLE])
    assert "arn:aws-cn:s3:::lake/t_rejects/*" in own["WriteTables"][1]
    assert own["Encrypt"] == (["kms:GenerateDataKey", "kms:Decrypt"], [key])
    assert "only-we-know" not in out + err
    assert account.gateway.requests == []


@pytest.mark.parametrize(
    ("refused", "permission"),
    [
        ("ReceiveMessage", "sqs:ReceiveMessage"),
        ("DeleteMessageBatch", "sqs:DeleteMessage"),
        ("ChangeMessageVisibilityBatch", "sqs:ChangeMessageVisibility"),
        ("GetQueueAttributes", "sqs:GetQueueAttributes"),
        ("list-type", "s3:ListBucket"),
        ("/in/a", "s3:GetObject"),
    ],
)
def test_check_connect_names_the_missing_permission(account, refused, permission):
    conf = account.job()
    url = account.set_up(conf)
    account.s3.put_object(Bucket=account.bucket, Key="in/a", Body="id")
    check = (
        "check",
        conf,
        "--connect",
        "--set",
        f"source.queue.endpoint={account.gateway.endpoint}",
    )
    account.gateway.refuse = lambda r: refused in f"{r.path}{r.headers}" and "AccessDenied"
    status, _, err = account.icefeed(*check)
    assert (status, err.count("Grant ")) == (1, 1)
    assert f"Grant {permission}" in err
    assert account.pending(url) == ["in/a"]


def test_check_connect_names_the_missing_rule_and_queue(account):
    conf = account.job()
    url = account.set_up(conf)
    status, out, _ = account.icefeed("check", conf, "--connect")
    assert (status, [line.partition(":")[0] for line in out.splitlines()]) == (
        0,
        ["config", "engine", "queue", "rule", "source", "catalog"],
    )
    account.gateway.refuse = lambda request: "notification" in request.path and "AccessDenied"
    assert "rule: not checked" in account.icefeed("check", conf, "--connect")[1]
    account.gateway.refuse = lambda _: None
    account.put_rules()
    status, _, err = account.icefeed("check", conf, "--connect")
    assert status == 1
    assert f"rule: No notification rule of {account.bucket} sends the uploads to" in err
    account.sqs.delete_queue(QueueUrl=url)
    assert "the queue does not exist" in account.icefeed("check", conf, "--connect")[2]


def test_check_connect_tries_an_announced_file_when_the_config_names_no_bucket(account):
    url = account.sqs.create_queue(QueueName=account.bucket)["QueueUrl"]
    conf = account.job(
        "orders", f'source.queue.URL = "{url}"', "source.file.path = s3://a-stand-in"
    )
    assert account.icefeed("check", conf, "--connect")[0] == 0
    account.sqs.send_message(QueueUrl=url, MessageBody=n.cloudtrail("a", bucket=account.bucket))
    account.s3.put_object(Bucket=account.bucket, Key="a", Body="id")
    account.gateway.refuse = lambda request: request.path.endswith("/a") and "AccessDenied"
    assert "Grant s3:GetObject" in account.icefeed("check", conf, "--connect")[2]


def test_preview_reads_the_included_folder_and_leaves_the_queue_alone(account):
    conf = account.job()
    url = account.set_up(conf)
    account.s3.put_object(Bucket=account.bucket, Key="in/dt=2026-01-05/a", Body="id\n7\n")
    assert json.loads(account.icefeed("preview", conf, "--json")[1]) == {
        "id": 7,
        "dt": "2026-01-05",
    }
    assert account.pending(url) == ["in/dt=2026-01-05/a"]


def test_setup_policy_and_teardown_cover_all_the_feeds_of_a_config(account):
    before = account.everything()
    top = f"s3://{account.bucket}"
    other = f"{account.bucket}-2"
    account.s3.create_bucket(Bucket=other)
    conf = account.job(
        "unused",
        f"""feeds {{
          a {{ source.file.path = "{top}/a/", destination.table = a }}
          below {{ source.file.path = "{top}/a/below/", destination.table = below }}
          far {{ source.file.path = "s3://{other}/far/", destination.table = far }}
          db {{
            for_each_folder = "{top}/db/{{table}}/"
            destination {{ table = "{{table}}", location = "{top}/tables/{{table}}" }}
          }}
        }}""",
    )
    conf.write_text(conf.read_text() + account.aws("setup", conf))
    made = account.everything()
    feeds = load_feeds(conf)
    (url,) = {feed.source.queue.url.text for feed in feeds.all_settings}
    assert feeds.fixed["far"].source.queue.backfill.path == f"s3://{other}/far/"
    assert len(json.loads(account.attributes(url)["Policy"])["Statement"]) == 2
    account.aws("setup", conf)
    assert account.everything() == made
    account.s3.put_object(Bucket=other, Key="far/1", Body="")
    keys = account.pending(url, "a/below/1", "db/t/1", "tables/t/1")
    assert sorted(keys) == ["a/below/1", "db/t/1", "far/1"]

    allowed = {
        s["Sid"]: s["Resource"] for s in json.loads(account.aws("policy", conf))["Statement"]
    }
    arn = f"arn:aws:s3:::{account.bucket}"
    assert {f"{arn}/a/*", f"{arn}/db/*", f"{arn}-2/far/*"} <= {*allowed["ReadSource"]}
    assert f"{arn}/tables/*/*" in allowed["WriteTables"]
    assert len(allowed["ConsumeQueue"]) == 1

    assert "Other feeds need that queue" in account.aws("teardown", conf, "--feed", "a", status=2)
    account.aws("teardown", conf)
    assert account.everything() == before
    assert "QueueConfigurations" not in account.s3.get_bucket_notification_configuration(
        Bucket=other
    )
