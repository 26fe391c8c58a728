"""With `delete_missing`, a key that `where` leaves out is missing, even beside a reject."""

import pytest

from tests.support.deliveries import in_folders, put

pytestmark = pytest.mark.both_engines


def load_with(feed, rejected):
    in_folders(feed, "upsert", "destination { keys = [id], delete_missing = true }")
    feed.set(
        "source.schema = [{ name: id, type: int }, { name: stock, type: int },"
        " { name: v, type: int }]",
        "source.delivery.min_rows_ratio = 0",
        'transform.where = "stock > 0"',
    )
    feed.send_records("dt=1/a", *({"id": id_, "stock": 1, "v": 1} for id_ in (1, 2, 3, 4)))
    put(feed, "dt=1/_SUCCESS", "")
    feed.run()
    feed.send_records("dt=2/a", {"id": 1, "stock": 0}, {"id": 2, "stock": 1}, {"id": 3, **rejected})
    put(feed, "dt=2/_SUCCESS", "")
    feed.run()


def test_a_filtered_key_goes_and_a_rejected_one_stays(feed):
    load_with(feed, {"stock": 1, "v": "x"})
    assert feed.ids() == [2, 3]


@pytest.mark.parametrize("rejected", [{"stock": "x"}, {"v": "x"}])
def test_nothing_is_deleted_if_where_cannot_tell_them_apart(feed, rejected):
    load_with(feed, rejected)
    assert feed.ids() == [1, 2, 3, 4]
    assert "missing keys are not deleted" in " ".join(feed.explain("dt=2/a").history[-1].notes)
