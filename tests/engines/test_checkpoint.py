import pytest

from icefeed.errors import IcefeedError


@pytest.mark.spark
@pytest.mark.parametrize(
    ("name", "message"),
    [("offsets", "checkpoint of another streaming job"), ("icefeed-format-2", "newer icefeed")],
)
def test_a_checkpoint_that_is_not_ours_is_left_alone(feed, name, message):
    checkpoint = feed.folder / "checkpoint"
    (checkpoint / name).mkdir(parents=True)
    with pytest.raises(IcefeedError, match=message):
        feed.api(f"checkpoint_location={checkpoint}").start(feed.spark).wait()
    assert [path.name for path in checkpoint.iterdir()] == [name]
