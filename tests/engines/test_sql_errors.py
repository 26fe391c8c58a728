"""A record that makes the config's SQL raise is rejected, and its text stays in its file."""

import json
import zipfile
from contextlib import ExitStack
from io import BytesIO

import pytest

from icefeed.engines.spark.process import process_spark
from icefeed.errors import IcefeedError

pytestmark = pytest.mark.spark

SECRET = "Status Code: 503 SlowDown, card 4111"


def notes(*values):
    return [{"id": id_, "note": note} for id_, note in enumerate(values)]


@pytest.mark.platform
@pytest.mark.parametrize(
    "setting",
    [
        "transform.sql=SELECT id, CAST(note AS INT) AS n, 6 DIV CAST(note AS INT) AS m FROM batch",
        "transform.where=6 / CAST(note AS INT) > 1",
        "transform.sql=SELECT id, sum(6 DIV CAST(note AS INT)) AS n FROM batch GROUP BY id",
        "transform.sql=SELECT id, 6 / sum(CAST(note AS INT)) AS n FROM batch GROUP BY id",
        "transform.sql=SELECT b.id FROM batch b JOIN range(9) r ON 6 DIV int(b.note) = r.id",
        "transform.sql=SELECT id, explode(array(6 / int(note))) n FROM batch",
        "destination.delete_when=6 / CAST(note AS INT) < 0",
    ],
    ids=["select", "where", "in a sum", "of a sum", "join", "explode", "delete_when"],
)
def test_only_the_records_that_raise_are_rejected(feed, setting):
    if "delete_when" in setting:
        feed.set("destination { mode = upsert, keys = [id] }")
    feed.send_records("a", *notes("1", SECRET, "0", "2", "x", None))
    feed.run(setting)
    assert {0, 3} <= set(feed.ids()) <= {0, 3, 5}
    rejects = feed.rejects("line", "code", "reason")
    assert [reject[:2] for reject in rejects] == [(line, "sql_error") for line in (2, 3, 5)]
    assert "CAST_INVALID_INPUT" in rejects[0][2]
    assert "DIVIDE_BY_ZERO" in rejects[1][2]


def test_update_when_may_raise_for_one_record(feed):
    feed.set(
        'destination { mode = upsert, keys = [id], update_when = "int(new.note) > int(old.note)" }'
    )
    feed.send_records("a", *notes("1", "1"))
    feed.run()
    feed.send_records("b", *notes("2", "x"))
    feed.run()
    assert (feed.by_id("note"), feed.rejected_ids()) == ({0: "2", 1: "1"}, [1])
    assert "'x'" in feed.rows("_rejects")[0]["reason"]


def test_an_error_that_every_record_raises_stops_the_job_whatever_its_text(feed):
    feed.set('transform.sql = "SELECT id, CAST(note AS INT) AS n FROM batch"')
    path = feed.send_records("a", *notes(SECRET, SECRET))
    with pytest.raises(
        IcefeedError, match=r"On every record .*landing/a .*CAST_INVALID_INPUT"
    ) as stop:
        feed.run()
    assert "4111" not in str(stop.value)
    assert feed.ledger("file") == []
    path.unlink()
    feed.send_records("b", *notes("1"))
    feed.run()
    feed.send_records("lone", *notes(SECRET))
    assert feed.run().files_set_aside == 1
    assert feed.retry().files_set_aside == 1
    assert feed.ids() == [0]


def test_a_job_with_a_query_keeps_no_text_and_retries_from_the_file(feed, caplog, capfd):
    query = "SELECT id, sha2(note, 256) AS hash, IF(id = 3, int(note), 0) AS n FROM batch"
    feed.set("source.file.format = csv", f'transform.sql = "{query}"')
    archive = BytesIO()
    with zipfile.ZipFile(archive, "w") as members:
        members.writestr("one", f'"{SECRET}"\nid;note\n1;x\n{2**40};{SECRET}\n3;{SECRET}\n')
        members.writestr("two", f"id,note\n2,x\n\n\n{2**40 + 1},x\n4111{'0' * 20},x\n")
    feed.write("a", archive.getvalue())
    feed.write("foreign", f"{SECRET}\n")
    gone = feed.write("gone", f"id,note\n4,x\n{2**40 + 2},x\n")
    feed.run()
    gone.unlink()
    feed.set("source.schema = [{ name: id, type: bigint }, { name: note, type: string }]")
    totals = feed.retry()
    assert (feed.ids(), totals.files_set_aside) == ([1, 2, 4, 2**40, 2**40 + 1], 2)
    left = {
        (row["member"], row["line"], row["code"], row["record"]) for row in feed.rows("_rejects")
    }
    assert left == {
        ("one", 5, "sql_error", None),
        ("two", 6, "out_of_range", None),
        (None, 3, "out_of_range", None),
    }
    outputs = [
        feed.rows("_rejects"),
        feed.rows("_files"),
        feed.explain("a"),
        caplog.text,
        capfd.readouterr(),
    ]
    assert [text for text in map(str, outputs) if "card 4111" in text or "41110000" in text] == []


def test_values_stay_out_of_sparks_log_until_the_last_of_overlapping_batches_ends(spark):
    manager = spark._jvm.org.apache.logging.log4j.LogManager
    logs_errors = manager.getLogger("org.apache.spark.executor.Executor").isErrorEnabled
    assert logs_errors()
    with ExitStack() as first, ExitStack() as second:
        first.enter_context(process_spark.hiding_values_from_log())
        second.enter_context(process_spark.hiding_values_from_log())
        first.close()
        assert not logs_errors()
    assert logs_errors()


def test_sparks_log_is_off_while_update_when_may_raise_on_hidden_values(feed, monkeypatch):
    from icefeed.engines.spark.sql import row_checks

    manager = feed.spark._jvm.org.apache.logging.log4j.LogManager
    logs_errors = manager.getLogger("org.apache.spark.executor.Executor").isErrorEnabled
    compute, was_logging = row_checks.materialize, []

    def watched(*arguments):
        was_logging.append(logs_errors())
        return compute(*arguments)

    monkeypatch.setattr(row_checks, "materialize", watched)
    feed.set('destination { mode = upsert, keys = [id], update_when = "int(new.note) > 0" }')
    feed.set("destination.rejects.keep_text = false").upload("a", [1])
    feed.run()
    assert set(was_logging) == {False}


def test_preview_applies_the_transform_unless_asked_for_the_records(feed, icefeed):
    feed.set(
        'transform { where = "id != 0", sql = "SELECT id, int(note) * 100 AS cents FROM batch" }'
    )
    feed.set("destination { mode = upsert, keys = [id] }")
    feed.send_records("a", *notes("1", "2", SECRET), {"id": None, "note": "3"}, {"id": "4111"})
    status, out, log = icefeed("preview", feed.conf, "--json")
    assert status == 3, log
    rows = list(map(json.loads, out.splitlines()))
    assert rows == [{"id": 1, "cents": 200}, {"id": 4111, "cents": None}]
    assert "line 3: the SQL raised" in log
    assert "card" not in log
    assert "before the upsert" in log
    _, out, _ = icefeed("preview", feed.conf, "--json", "--records")
    assert json.loads(out.splitlines()[2]) == {"id": 2, "note": SECRET}
    assert not feed.exists()
