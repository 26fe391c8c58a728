import pytest

from icefeed.discovery.offer import Offer
from icefeed.errors import IcefeedError
from icefeed.job.checkpoint import claim_checkpoint
from icefeed.job.spool import read_spool, write_spool
from icefeed.staging.receipts import FileResult, Outcome
from icefeed.staging.rejects import BadMessage
from icefeed.storage.files import SourceFile


@pytest.mark.parametrize(
    ("name", "message"),
    [("offsets", "checkpoint of another streaming job"), ("icefeed-format-2", "newer icefeed")],
)
def test_a_checkpoint_that_is_not_ours_is_left_alone(session, tmp_path, name, message):
    (tmp_path / name).mkdir()
    with pytest.raises(IcefeedError, match=message):
        claim_checkpoint(f"file://{tmp_path}", session)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_an_offer_comes_back_from_the_spool_in_order(tmp_path):
    files = [SourceFile(f"file:///{n}\n\udce9", n, n, None) for n in range(12)]
    offer = Offer(files, {SourceFile("s3://b/k", 1, 2, "etag"): "too_old"}, 7)
    offer.failures.append(FileResult(files[0], Outcome.GONE, "deleted", "why"))
    offer.bad_messages.append(BadMessage("id", "two\nlines", "why"))
    offer.job_state["backfill"] = {"after": "s3://b/k"}
    assert read_spool(reversed(write_spool(offer, tmp_path).read_text().splitlines())) == offer
