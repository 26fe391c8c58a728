"""What more executors bring, and what the driver costs. docs/performance.md has the method."""

from tests.bench.cluster.scenes import Scenes
from tests.bench.command import run_scenes
from tests.bench.speed.data import Data

run_scenes(__doc__, Scenes, Data)
