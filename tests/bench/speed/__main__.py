"""icefeed's speed beside a plain Spark job's and DuckDB's. docs/performance.md has the method."""

from tests.bench.command import run_scenes
from tests.bench.speed.data import Data
from tests.bench.speed.scenes import Scenes

run_scenes(__doc__, Scenes, Data)
