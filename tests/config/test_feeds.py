"""A config with `feeds`."""

import pytest

import icefeed
from icefeed.config.feeds import load_feeds
from icefeed.config.folders import FolderPattern
from icefeed.errors import ConfigError

DEFAULTS = "source { file.format = json, schema = infer }\n"
QUEUE = 'source.queue.URL = "https://sqs.eu-central-1.amazonaws.com/123456789012/q"\n'
A = 'feeds.a { source.file.path = "s3://b/a/", destination.table = a }\n'
B = 'feeds.b { source.file.path = "s3://b/b/", destination.table = b }\n'
EACH = 'feeds.e { for_each_folder = "s3://b/{db}/{table}/", destination.table = "{table}" }\n'


def test_keys_outside_are_defaults_which_a_feed_may_change_or_unset():
    feeds = load_feeds(
        f"""{DEFAULTS}{QUEUE}{A}{B}
        destination.properties {{ write.x = 1, write.y = 1 }}
        source {{ queue.backfill.path = "s3://b/", file.header = true }}
        checkpoint_location = "s3://b/checkpoints/"
        feeds.b.source.queue = null
        feeds.b.destination.properties {{ write.x = 2, write.x.z = 3 }}"""
    )
    a, b = feeds.fixed.values()
    assert (a.job, b.job, b.source.queue) == ("default.a", "default.b", None)
    assert (a.source.queue.include, a.source.queue.backfill.path) == (("s3://b/a/",), "s3://b/a/")
    assert a.source.queue.header is True
    assert b.destination.properties == {"write.x": "2", "write.y": "1", "write.x.z": "3"}
    assert a.checkpoint_location == "s3://b/checkpoints/default.a"


@pytest.mark.parametrize(
    ("text", "mistake"),
    [
        (A + B + "feeds.b.destination.table = A", "feeds.b.name: default.A is also the name of"),
        (A + B + "name = both", "name: both is also the name of feeds.a"),
        (A + B + "feeds.b.destination.table = a_files", "feeds.a needs the name default.a_files"),
        (
            A + B + 'destination.location = "s3://b/t"',
            "destination.location: is also that of feeds.a",
        ),
        (A + B + "destination.mode = sideways", "1 mistake:\n  destination.mode: 'sideways'"),
        (A + "feeds.a.destination.tabel = x", "feeds.a.destination.tabel: unknown key"),
        (A + "feeds.a.metrics.port = 9", "feeds.a.metrics: is for all feeds alike"),
        (A + "feeds.a.aws.region = ${UNSET_VARIABLE}", "feeds.a.aws.region: the environment"),
        (QUEUE + "feeds.a.destination.table = a", "feeds.a.source.file.path: must be on the queue"),
        (A + "feeds.a.overrides.x.name = y", "feeds.a.overrides: goes with for_each_folder"),
        (EACH + "feeds.e.destination.table = t", "is the same for every folder"),
        (EACH + 'feeds.e.destination.schema = "{bd}"', "for_each_folder has no {bd}"),
        (EACH + 'destination.location = "s3://b/t"', "location: would be the same for every"),
        (EACH + 'feeds.e.for_each_folder = "s3://b/x/"', "must have each of its names once"),
        (EACH + 'feeds.e.for_each_folder = "s3://{b}/x/"', "feeds.e.for_each_folder: needs a"),
        (EACH + "feeds.e.overrides.t.source.bad_rows = x", "feeds.e.overrides.t.source.bad_rows"),
        ("feeds = []", "feeds: must name each feed"),
    ],
)
def test_a_mistake_is_reported_under_the_key_where_it_was_written(text, mistake):
    with pytest.raises(ConfigError) as error:
        load_feeds(DEFAULTS + text)
    assert mistake in str(error.value)


def test_each_problem_has_the_key_under_which_it_was_written():
    with pytest.raises(ConfigError) as error:
        load_feeds(DEFAULTS + A + B + "destination.mode = sideways\nfeeds.b.metrics.port = 9")
    assert [problem.key for problem in error.value.problems] == [
        "destination.mode",
        "feeds.b.metrics",
    ]
    assert error.value.problems[1].message == "is for all feeds alike. Move it out of `feeds`."


@pytest.mark.parametrize("parent", ["", "feeds.a."])
def test_a_key_with_a_space_is_reported_where_it_was_written(parent):
    schema = f'{parent}source.schema = [{{ name: "Order Date", type: dat }}]'
    with pytest.raises(ConfigError) as error:
        load_feeds(DEFAULTS + A + B + schema)
    keys = [problem.key for problem in error.value.problems]
    assert keys == [f"{parent}source.schema[Order Date].type"]


def test_two_feeds_with_names_of_their_own_may_load_one_table():
    text = DEFAULTS + A + B + "feeds.b { name = second, destination.table = a }"
    assert [feed.job for feed in load_feeds(text).fixed.values()] == ["default.a", "second"]


def test_a_variable_called_feeds_stays_a_variable():
    text = "feeds.a.path = in\nsource.file.path = ${feeds.a.path}\ndestination.table = t"
    assert icefeed.Feed.from_string(DEFAULTS + text).settings.source.file.path.endswith("/in")
    with pytest.raises(ConfigError, match=r"icefeed\.Feeds"):
        icefeed.Feed.from_string(DEFAULTS + A)


@pytest.mark.parametrize(
    ("pattern", "folders", "names"),
    [
        ("x/{db}/{t}", ["Shop", "Order Lines"], {"db": "shop", "t": "order_lines"}),
        ("x/{t}/", ["Größe'; DROP--"], {"t": "grosse___drop__"}),
        ("x/pg.{db}.{t}/", ["pg.shop.a.b"], {"db": "shop", "t": "a_b"}),
        ("x/{db}/*/table={t}", ["a", "v1", "table=b"], {"db": "a", "t": "b"}),
        ("x/pg.{db}.{t}/", ["pgXshop.a"], None),
        ("x/{db}/{t}", ["a"], None),
    ],
)
def test_folders_give_plain_names(pattern, folders, names):
    assert FolderPattern(pattern).names_in(folders) == names
