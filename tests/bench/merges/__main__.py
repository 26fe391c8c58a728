"""The speed and memory of merges, beside Spark's MERGE, pyiceberg's upsert and delta-rs's merge."""

from tests.bench.command import run_scenes
from tests.bench.merges.data import MergeData
from tests.bench.merges.scenes import Scenes


def data_at_scale(folder, scale):
    return MergeData(folder / f"merges-{scale:g}", scale)


run_scenes(__doc__, Scenes, data_at_scale, can_scale=True)
