"""Which announced files a feed with a queue takes."""

import pytest

from icefeed.config.settings import FileSettings, QueueSettings
from icefeed.discovery.paths.selection import Selection


def selection(file=None, **queue):
    return Selection(
        FileSettings.model_validate({"format": "csv", **(file or {})}),
        QueueSettings.model_validate(queue),
    )


@pytest.mark.parametrize(
    ("include", "inside", "outside"),
    [
        ("s3a://b/in", ["b/in/a", "b/in/x/a", "b/in"], ["b/in2/a", "c/in/a"]),
        ("s3://b/in/**/*.csv", ["b/in/a.csv", "b/in/x/y/a.csv"], ["b/in/a.json"]),
        ("s3://logs-*/in", ["logs-1/in/a"], ["b/in/a", "logs-1/out/a"]),
        ("*.csv", ["b/a.csv", "c/x/a.csv"], ["b/a.json"]),
        ("in/", ["b/in/a"], ["b/x/in/a"]),
        (r"s3://b/x\[1\]/", ["b/x[1]/a"], ["b/x1/a"]),
        (["s3://b/x", "s3://b/_y"], ["b/x/a", "b/_y/a"], ["b/z/a"]),
    ],
)
def test_include_takes_globs_of_urls(include, inside, outside):
    skip_reasons = [
        selection(include=include).skip_reason(f"s3://{url}") for url in inside + outside
    ]
    assert skip_reasons == [None] * len(inside) + ["outside"] * len(outside)


def test_the_listed_path_limits_nothing_but_its_rules_carry_over():
    selected = selection({"path": "s3://b/_in", "exclude": ["old/**", "*.tmp"]})
    keys = ["_in/a", "elsewhere/a", "_in/old/a", "_in/_temporary/a", "_other/a", "x/a.tmp"]
    assert [selected.skip_reason(f"s3://b/{key}") for key in keys] == [
        *(None, None, "excluded", "not_data", "not_data", "excluded")
    ]


def test_the_jobs_own_files_are_never_a_source():
    selected = selection(include="s3://b/")
    selected.places.add_written("s3a://b/table/data/")
    assert selected.skip_reason("s3://b/table/data/1.parquet") == "not_data"
    assert selected.skip_reason("s3://b/table/database.csv") is None
