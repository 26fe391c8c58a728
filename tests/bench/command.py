"""The command line that the benchmarks with several scenes share."""

import argparse
import compileall
import os
import sys
import tempfile
import time
from pathlib import Path

import icefeed
from tests.support.loopback import stay_on_loopback


def run_scenes(description, scenes_class, make_data, can_scale=False):
    """Runs the scenes that the command line names. Each is a public method of `scenes_class`.

    `make_data` is given the folder for the generated files and, with `can_scale`, their scale.
    """
    names = [name for name in vars(scenes_class) if not name.startswith("_")]
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("scenes", nargs="*", help=f"any of {', '.join(names)}; by default all")
    parser.add_argument("--runs", type=int, default=3, help="of which the median is taken")
    parser.add_argument("--data", type=Path, help="a folder in which to keep the generated files")
    if can_scale:
        parser.add_argument("--scale", type=float, default=1, help="of all sizes; 0.01 is a trial")
    arguments = parser.parse_args()
    for name in set(arguments.scenes).difference(names):
        parser.error(f"there is no scene {name!r}; choose from {', '.join(names)}")

    stay_on_loopback()
    # As an installation does. With PYTHONDONTWRITEBYTECODE, each process would compile it anew.
    compileall.compile_dir(Path(icefeed.__file__).parent, quiet=1)
    sys.stdout.reconfigure(line_buffering=True)
    print(f"{os.cpu_count()} cores; medians of {arguments.runs} runs")
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(arguments.data or temporary).absolute()
        data = make_data(folder, arguments.scale) if can_scale else make_data(folder)
        scenes = scenes_class(data, arguments.runs)
        for name in arguments.scenes or names:
            print(name)
            began = time.monotonic()
            getattr(scenes, name)()
            print(f"  (this scene took {time.monotonic() - began:.0f} s)")
