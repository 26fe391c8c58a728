import re

import pytest

from icefeed.config.settings import Settings, all_keys
from icefeed.errors import ConfigError, Problem
from icefeed.schema.partitions import Partition
from icefeed.schema.types import plain_arrow
from tests.support.configs import load_settings
from tests.support.processes import ROOT

LEAST = "source.file { format = csv, path = /in }\ndestination.table = orders\n"
BASE = LEAST + "source.schema = [{ name: id, type: int }, { name: ts, type: timestamp }]\n"


@pytest.fixture
def load(tmp_path):
    def load_text(text, *overrides, **options):
        (tmp_path / "a.conf").write_text(text)
        return load_settings(tmp_path / "a.conf", overrides, **options)

    return load_text


@pytest.fixture
def mistakes(load):
    def message_for(text, *overrides):
        with pytest.raises(ConfigError) as raised:
            load(text, *overrides)
        return str(raised.value)

    return message_for


def test_an_iomete_config_is_read_unchanged(load):
    settings = load("""{
      source: {
        file: { format: csv, header: true, path: "s3a://bucket/in/", max_files_per_trigger: 1,
                latest_first: false, max_file_age: "7d", filename_only: true }
        schema: [
          { name:a, type:integer }, { name:b, type:bigint }, { name:c, type:date-time },
          { name:d, type:time }, { name:e, type:list }, { name:f, type:array, items:double },
          { name:g, type: struct, properties: [ {name:h, type:boolean}, {name:i, type:date} ] }
        ]
      }
      destination: { schema: sales, table: orders, partitions: [] }
      processing_time: {
        interval: 5
        unit: minutes # or seconds
      }
    }""")
    file = settings.source.file
    assert (file.header, file.max_files_per_trigger, file.filename_only) == (True, 1, True)
    assert (file.max_file_age_seconds, settings.processing_time.seconds) == (7 * 86400, 300)
    assert settings.job == "sales.orders"
    assert [str(field.type) for field in plain_arrow(settings.source.declared)] == [
        *("int32", "int64", "timestamp[us, tz=UTC]", "timestamp[us, tz=UTC]"),
        *("list<element: string>", "list<element: double>", "struct<h: bool, i: date32[day]>"),
    ]


@pytest.mark.parametrize("path", ["/json-path/", '"s3a://{bucket}/<folder>"', "${NOT_SET}", "null"])
@pytest.mark.parametrize("format_", ["csv", "json"])
def test_an_iomete_queue_config_is_read_unchanged(load, format_, path):
    settings = load(f"""{{
      source: {{
        file: {{ format: {format_}, header: "<header>", path: {path}, latest_first: maybe,
                 max_files_per_trigger: 1, max_file_age: "7d" }}
        schema: [{{ name: id, type: int }}]
        queue: {{
          URL: https://sqs.eu-central-1.amazonaws.com/{{account_number}}/{{queue_name}}
          fetch_interval_seconds: 2,
          log_polling_wait_time_seconds: 7
        }}
      }}
      destination: {{ schema: default, table: orders, partitions: [] }}
    }}""")
    queue, file = settings.source.queue, settings.source.file
    assert (queue.url.region, queue.url.is_placeholder) == ("eu-central-1", True)
    assert (queue.fetch_interval_seconds, queue.long_polling_wait_time_seconds) == (2, 7)
    assert (file.path, file.header, file.latest_first) == (None, None, False)


def test_pyhocons_traps_do_not_reach_the_user(load, monkeypatch):
    monkeypatch.setenv("FLAG", "false")
    settings = load(
        LEAST
        + """
        source.file { max_file_age = 7d, max_bytes_per_trigger = 512m, latest_first = ${FLAG} }
        source.schema = [{ name: NULL, type: decimal(12,2) }, { name: 0000, type: long }]
        destination.partitions = [bucket(16, 0000), NULL]
        destination.properties { write.target-file-size-bytes = 512m, code = 0000 }
        processing_time = 500ms
        """
    )
    file = settings.source.file
    assert (file.max_file_age_seconds, file.max_bytes_per_trigger) == (604800, 512 * 2**20)
    assert file.latest_first is False
    fields = [(field.name, str(field.type)) for field in settings.source.declared.fields]
    assert fields == [("NULL", "decimal(12,2)"), ("0000", "bigint")]
    assert settings.destination.partitions == (Partition("0000", "bucket", 16), Partition("NULL"))
    assert list(settings.destination.properties.values()) == [str(512 * 2**20), "0000"]
    assert settings.processing_time.seconds == 0.5


def test_all_mistakes_come_together_each_with_its_key(mistakes):
    message = mistakes("""
        source.file { format = yml, heder = true, max_files_per_trigger = 0, path = ${NOT_SET} }
        source.schema = [{ name: a, type: strng }, { type: int }, { name: s, type: struct }]
        source.timezone = Mars/Olympus
        destination.partitions = ["week(a)"]
    """)
    keys = [line.strip().partition(": ")[0] for line in message.splitlines()[1:]]
    assert "has 10 mistakes" in message
    assert sorted(keys) == [
        *("destination.partitions[0]", "destination.table", "source.file.format"),
        *("source.file.heder", "source.file.max_files_per_trigger", "source.file.path"),
        *("source.schema[1]", "source.schema[a].type", "source.schema[s].properties"),
        "source.timezone",
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("source.file.heder = true", "Did you mean source.file.header?"),
        ("source.format = csv", "Did you mean source.file.format or destination.format"),
        ("zzz = 1", "The keys here are: name, engine, catalog, source"),
        ("source.file = x", "source.file: must be an object"),
        ("source = x", "source: must be an object"),
        ("source.file.path = [a]", "must be a single value"),
        ('source.file.path = "hdfs://b/p"', "hdfs: is not supported. Use a local path, file:, s3:"),
        ('source.file.path = "abfss://box/p"', "needs a container and its account"),
        (
            'source.queue { URL = projects/p/subscriptions/s, include = "s3://b/in" }',
            "announces files at gs://, so none of s3://b/in",
        ),
        ('source.file.path = "s3://*/p"', "needs a bucket's name"),
        ('source.file.path = "${HOME}/in"', "${HOME}, which is not expanded inside quotes"),
        ("source.file.min_file_age = 5", "Give a number and a unit"),
        ("source.file.max_bytes_per_trigger = lots", "512m or 10GB"),
        ("source.file.header = maybe", "true, false or auto"),
        ("source.file.csv.quote = ab", "one ASCII symbol"),
        ("source.file.exclude { a = b }", "must be a list"),
        ("source.file.csv.encoding = klingon", "is not an encoding"),
        ('source.file.csv { delimiter = ";", quote = ";" }', "cannot also be the quote"),
        ('source.file.csv.trailer = "("', "is not a regular expression"),
        ('source.file.path_pattern = "(?<day>.*)"', "the group 'day' is no field"),
        ("source.max_bad_ratio = 5", "For 5%, write 0.05"),
        ("source.schema = [{ name: a, type: date, format: yyyy-mm-dd }]", "mm is minutes"),
        ('source.schema = [{ name: a, type: date, format: "dd/MM/YYYY" }]', "'YYYY' is not a"),
        ("source.schema = [{ name: a, type: int, format: epoch_millis }]", "only goes with a date"),
        ("source.schema = [{ name: a, type: string, lowercase_keys: true }]", "with type json"),
        ("source.schema = [{ name: a, type: int, from: { b: c } }]", "a dotted path or a list"),
        ("source.fields = [{ name: a }]", "only goes with source.schema = table or infer"),
        ("source.file.path = null", "source.file.path: is missing"),
        ("source.queue {}", "source.queue.URL: is missing"),
        ("source.queue = x", "source.queue: must be an object"),
        ("source.queue.URL = arn:aws:sqs:us-east-1:1:q", "not its name or ARN"),
        ("source.queue.url = ${NOT_SET}", "1 mistake:\n  source.queue.URL: the environment"),
        ("source.queue.inclde = x", "Did you mean source.queue.include?"),
        ("source.queue.include = /in", "must be a glob of object URLs"),
        ("source.queue.log_polling_wait_time_seconds = 21", "less than or equal to 20"),
        ("source.queue.backfill.interval = 1h", "source.queue.backfill.path: is missing"),
        ("source.queue.backfill.path = /in", "must be on S3"),
        ("source.queue.backfill.interval = daily", "Or write once."),
        ("source.queue.backfill.modified_after = 03/04/2026", "is not a time"),
        ("aws.role_arn = loader", "must be an ARN, such as arn:aws:iam::123456789012:role/"),
        ("aws.external_id = abc", "Add aws.role_arn"),
        ("aws.kms_keys = [alias/x]", "aws.kms_keys[0]: must be an ARN"),
        ("aws.region = eu central", "not a region's code"),
        ("destination.table = a.b", "destination.schema"),
        ("destination.warehouse = s3://b/w", "set destination.location"),
        ("destination.partitions = [nope]", "'nope' is not in the schema. Use one of: id, ts."),
        ("destination.partitions = [day(id)]", "day(id) cannot be computed from a column of type"),
        ("destination.partitions = [day(ts), hour(ts)]", "Keep the finer one"),
        ("destination.partitions = [id, ID]", "is listed twice"),
        ("destination.properties.x-bytes = big", "x-bytes: 'big' is not a size"),
        ("source.schema = guess", "Use infer, table or a field list"),
        ("source.schema = [{ name: null, type: int }]", 'needs quotes: "null"'),
        ("source.schema = [{ name: a, type: decimal(40,2) }]", "p from 1 to 38"),
        ("source.schema = [{ name: a, type: int, items: int }]", "does not go with type int"),
        ("source.schema = [{ name: a, typ: int }]", "Did you mean type?"),
        ("source.schema = [{ name: a, type: int }, { name: A, type: int }]", "listed twice"),
        ("processing_time { interval = 5, unit = ages }", "Use seconds or minutes"),
        ("aws.endpoint = minio:9000", "starts with http:// or https://"),
        ("spark.a = [1]", "spark.spark.a: must be a single value"),
    ],
)
def test_a_mistake_names_its_remedy(mistakes, line, message):
    assert message in mistakes(BASE + line)


def test_no_secret_is_shown(mistakes):
    message = mistakes(
        BASE
        + """
        source.file.path = "s3a://AKIAEXAMPLE:hunter2/secret@bucket/in"
        aws.secret_key = hunter2-secret
        spark { "spark.hadoop.fs.s3a.secret.key" = [hunter2-secret] }
        """
    )
    assert "has 3 mistakes" in message
    assert "hunter2" not in message


def test_without_a_schema_only_csv_is_inferred_and_only_when_spark_says_so(load, mistakes):
    switch = "spark.sql.streaming.schemaInference"
    for message in (
        mistakes(LEAST),
        mistakes(LEAST, f"{switch}=true", "source.file.format=json"),
        mistakes(LEAST, f"{switch}=true", "source.queue.URL=http://127.0.0.1/1/q"),
    ):
        assert re.match(r"Schema must be defined\..*`infer`.*`table`.*icefeed init", message)
    assert load(LEAST, "source.file.format=orc").source.declared == "infer"
    assert load(LEAST, f"{switch}=true").source.declared == "infer"
    assert load(LEAST, submitted_conf={switch: "true"}).source.declared == "infer"


def test_a_missing_schema_has_its_key_though_the_message_does_not_show_it(load):
    with pytest.raises(ConfigError) as raised:
        load(LEAST)
    assert raised.value.problems == [Problem("source.schema", str(raised.value))]


@pytest.mark.parametrize("name", ["Order Date", "dc:date"])
def test_a_key_with_a_space_or_a_colon_is_the_problems_key(load, name):
    with pytest.raises(ConfigError) as raised:
        load(LEAST + f'source.schema = [{{ name: "{name}", type: dat }}]')
    assert [problem.key for problem in raised.value.problems] == [f"source.schema[{name}].type"]


def test_a_key_that_others_refer_to_is_the_users_own(load):
    settings = load("bucket = b\n" + BASE + 'source.file.path = "s3://"${bucket}/in')
    assert settings.source.file.path == "s3://b/in"


UPSERT = "destination { mode = upsert, keys = id }\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("destination.mode = upsert", "destination.keys: is missing, and upsert needs it"),
        ("destination.keys = id", "destination.keys: has no effect on an append"),
        ("destination.partial = true", "destination.partial: only goes with"),
        (UPSERT + "destination.keys = nope", "'nope' is not a loaded column. Use one of: id, ts"),
        (UPSERT + "destination.order_by = ts.x", "order_by: 'ts.x' is not a loaded column"),
        (UPSERT + "destination.untracked = ts", "untracked: only goes with destination.mode = his"),
        (
            "destination { mode = history, keys = id, track = ts, untracked = ts }",
            "stands in place of destination.track",
        ),
        (UPSERT + "destination.soft_delete = true", "needs destination.delete_when"),
        (UPSERT + "source.file.latest_first = true", "apply files in the wrong order"),
        (UPSERT + "source.file.on_overwrite = replace", "cannot take rows back in the mode upsert"),
        ("source.file.on_overwrite = replace", "Set destination.lineage to true"),
        ("destination { format = delta, partitions = [day(ts)] }", "Delta cannot partition by day"),
    ],
)
def test_destination_keys_that_do_not_go_together(mistakes, text, message):
    assert message in mistakes(BASE + text)


def test_spark_keys_may_leave_out_their_prefix(load):
    settings = load(BASE + 'spark { "spark.a.b" = 1, c.d = 512m }', "spark.a.b=2")
    assert settings.spark == {"spark.a.b": "2", "spark.c.d": "512m"}


def test_the_reference_has_every_key():
    page = (ROOT / "docs" / "configuration.md").read_text()
    keys = list(all_keys(Settings))
    leaves = [key for key in keys if not any(other.startswith(f"{key}.") for other in keys)]
    assert [key for key in leaves if f"`{key}`" not in page] == []
