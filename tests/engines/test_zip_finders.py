"""A task leaves no finder that would read a zip file's index again before the next task."""

import importlib
import sys
import zipfile

from icefeed.engines.spark.zip_finders import call_without_zip_finders


def test_a_zip_file_is_not_read_again_and_its_modules_can_still_be_imported(tmp_path, monkeypatch):
    path = tmp_path / "library.zip"
    with zipfile.ZipFile(path, "w") as archive:
        for name in ("__init__", "first", "second"):
            archive.writestr(f"zipped_library/{name}.py", f"NAME = {name!r}")
    monkeypatch.syspath_prepend(path)
    importlib.import_module("zipped_library.first")
    assert str(path / "zipped_library") in sys.path_importer_cache

    finders = call_without_zip_finders(list, sys.path_importer_cache)
    assert not [finder for finder in finders if finder.startswith(str(path))]
    assert importlib.import_module("zipped_library.second").NAME == "second"
