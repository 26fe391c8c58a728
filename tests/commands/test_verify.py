from datetime import UTC, datetime

import pytest

from icefeed.commands.survey import Survey


def kinds(findings):
    return [(one.kind, one.path and one.path.rpartition("/")[2]) for one in findings]


@pytest.mark.with_sql
@pytest.mark.both_formats
def test_each_kind_of_damage_is_named_with_its_file(feed):
    feed.set("destination.lineage = true")
    for id_, name in enumerate(["thinned", "doubled", "sound"]):
        feed.upload(name, [id_, f"bad {id_}"], modified=100)
    feed.upload("failed", ["bad"], modified=100)
    feed.run()
    clean = feed.verify()
    assert (clean.differences, kinds(clean.set_aside)) == ([], [("failed", "failed")])

    feed.sql("DELETE FROM {t} WHERE id = 0")
    feed.sql("INSERT INTO {t} SELECT * FROM {t} WHERE id = 1")
    feed.sql("INSERT INTO {t}_rejects SELECT * FROM {t}_rejects WHERE path LIKE '%doubled'")
    feed.upload("unseen", [9], modified=200)
    assert kinds(feed.verify().differences) == [
        ("not_loaded", "unseen"),
        ("extra_rejects", "doubled"),
        ("extra_rows", "doubled"),
        ("missing_rows", "thinned"),
    ]
    between = datetime.fromtimestamp(150, UTC)
    assert kinds(feed.verify(since=between).differences) == [("not_loaded", "unseen")]
    assert feed.verify("sound", "unseen", until=between).differences == []


@pytest.mark.with_sql
def test_without_lineage_the_total_shows_a_rollback_or_a_delete(feed):
    feed.upload("a", [1, 2])
    feed.run()
    before = feed.version()
    feed.upload("b", [3])
    feed.run()
    feed.sql("INSERT INTO {t} VALUES (3, null)")
    assert kinds(feed.verify().differences) == [("extra_rows", None)]
    feed.roll_back(before)
    assert kinds(feed.verify().differences) == [("rolled_back", None), ("missing_rows", None)]


@pytest.mark.both_formats
def test_a_batch_that_lands_meanwhile_is_no_difference(feed, monkeypatch):
    feed.upload("a", [1])
    feed.run()
    look = Survey.refresh

    def look_and_be_overtaken(survey):
        look(survey)
        feed.upload(f"b{feed.ids()[-1]}", [feed.ids()[-1] + 1, "bad"])
        feed.run()

    monkeypatch.setattr(Survey, "refresh", look_and_be_overtaken)
    assert feed.verify().differences == []
    assert feed.ids() == [1, 2, 3]


@pytest.mark.both_engines
def test_other_jobs_rows_and_filtered_ones_are_no_difference(feed):
    feed.set("destination.lineage = true", 'transform.where = "id > 1"').upload("a", [1, 2])
    feed.run()
    feed.run("name=other", "source.file.include_existing=true")
    assert (feed.ids(), feed.verify().differences) == ([2, 2], [])


def test_a_lost_notification_is_found_if_the_config_names_a_folder(queue_feed):
    feed = queue_feed
    feed.upload("told", [1])
    feed.upload_unannounced("untold", [2])
    feed.run()
    assert "names no folder" in feed.verify().not_checked[0]
    assert kinds(feed.with_backfill().verify().differences) == [("not_loaded", "untold")]
