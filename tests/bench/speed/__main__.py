"""icefeed's speed beside a plain Spark job's and DuckDB's. docs/performance.md has the method."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from tests.bench.speed.data import Data
from tests.bench.speed.scenes import Scenes
from tests.support.loopback import stay_on_loopback

SCENES = [name for name in vars(Scenes) if not name.startswith("_")]


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.bench.speed", description=__doc__)
    parser.add_argument("scenes", nargs="*", help=f"any of {', '.join(SCENES)}; by default all")
    parser.add_argument("--runs", type=int, default=3, help="of which the median is taken")
    parser.add_argument("--data", type=Path, help="a folder in which to keep the generated files")
    arguments = parser.parse_args()
    for name in set(arguments.scenes).difference(SCENES):
        parser.error(f"there is no scene {name!r}; choose from {', '.join(SCENES)}")
    stay_on_loopback()
    sys.stdout.reconfigure(line_buffering=True)
    print(f"{os.cpu_count()} cores; medians of {arguments.runs} runs")
    with tempfile.TemporaryDirectory() as folder:
        scenes = Scenes(Data(Path(arguments.data or folder).absolute()), arguments.runs)
        for name in arguments.scenes or SCENES:
            print(name)
            getattr(scenes, name)()


main()
