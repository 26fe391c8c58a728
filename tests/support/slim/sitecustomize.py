"""With this folder on PYTHONPATH, Python and its children lack what a slim install lacks."""

import sys
from importlib.machinery import PathFinder

ABSENT = ("pyspark", "py4j", "pandas", "pytz")


class SlimFinder(PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        return None if name in ABSENT else super().find_spec(name, path, target)


sys.meta_path[sys.meta_path.index(PathFinder)] = SlimFinder
