"""The speed and memory of merges, beside Spark's MERGE, pyiceberg's upsert and delta-rs's merge."""

import argparse
import compileall
import os
import sys
import tempfile
import time
from pathlib import Path

import icefeed
from tests.bench.merges.data import MergeData
from tests.bench.merges.scenes import Scenes
from tests.support.loopback import stay_on_loopback

SCENES = [name for name in vars(Scenes) if not name.startswith("_")]


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.bench.merges", description=__doc__)
    parser.add_argument("scenes", nargs="*", help=f"any of {', '.join(SCENES)}; by default all")
    parser.add_argument("--runs", type=int, default=3, help="of which the median is taken")
    parser.add_argument("--scale", type=float, default=1, help="of all sizes; 0.01 makes a trial")
    parser.add_argument("--data", type=Path, help="a folder in which to keep the files and tables")
    arguments = parser.parse_args()
    for name in set(arguments.scenes).difference(SCENES):
        parser.error(f"there is no scene {name!r}; choose from {', '.join(SCENES)}")
    stay_on_loopback()
    # As an installation does. With PYTHONDONTWRITEBYTECODE, each process would compile it anew.
    compileall.compile_dir(Path(icefeed.__file__).parent, quiet=1)
    sys.stdout.reconfigure(line_buffering=True)
    print(f"{os.cpu_count()} cores; medians of {arguments.runs} runs; scale {arguments.scale:g}")
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(arguments.data or temporary).absolute() / f"merges-{arguments.scale:g}"
        scenes = Scenes(MergeData(folder, arguments.scale), arguments.runs)
        for name in arguments.scenes or SCENES:
            print(name)
            began = time.monotonic()
            getattr(scenes, name)()
            print(f"  (this scene took {time.monotonic() - began:.0f} s)")


main()
