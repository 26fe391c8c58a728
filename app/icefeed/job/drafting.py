"""What `icefeed init` finds out about files for which there is no config yet."""

from typing import Any

from icefeed.config.settings import Settings
from icefeed.formats.encodings import UnknownEncoding
from icefeed.formats.inference import Inferred
from icefeed.formats.sample import Sample, sniff_format
from icefeed.job.source import Source
from icefeed.logs import counted, log
from icefeed.staging.receipts import described


def draft(path: str) -> tuple[Inferred | None, Source]:
    """Each setting that the files turn out to need is chosen, and they are sampled again."""
    source = _source(path, {"format": "csv"})
    files = sorted(source.selection.files(source.store), key=lambda file: file.url)
    chosen: dict[str, Any] = {"format": sniff_format(files, source.access)}
    while True:
        source = _source(path, chosen)
        sample = source.sample(files)
        found = None
        if not (needed := {k: v for k, v in _needed(sample, chosen).items() if k not in chosen}):
            found = source.inferred(sample)
            uneven = sum("csv.ragged" in r.misfit.reason for r in found.rejects) if found else 0
            needed = {"csv.ragged": "allow"} if uneven and "csv.ragged" not in chosen else {}
        if not needed:
            break
        chosen |= needed
    if found:
        found.settings |= {key: value for key, value in chosen.items() if key != "format"}
        if found.rejects:
            rows = counted(len(found.rejects), "row")
            log.warning(
                "No config would load %s of the sample: %s.", rows, described(found.rejects[0])
            )
    if "csv.ragged" in chosen:
        log.warning("Rows differ in length. If the last is a trailer, set csv.trailer, not ragged.")
    return found, source


def _needed(sample: Sample, chosen: dict[str, Any]) -> dict[str, Any]:
    for file, error in sample.failures:
        if isinstance(error, UnknownEncoding) and error.guess and "csv.encoding" not in chosen:
            log.warning(
                "%s looks like %s. Check its text with `icefeed preview`.", file.url, error.guess
            )
            return {"csv.encoding": error.guess}
    keys = {key for record in sample.records for key in record}
    if chosen["format"] == "json" and len(keys) == 1:
        arrays = [value for record in sample.records for value in record.values()]
        are_rows = all(isinstance(a, list) and all(isinstance(i, dict) for i in a) for a in arrays)
        if are_rows and any(arrays) and "." not in (key := keys.pop()):
            return {"json.records_path": key}
    return {}


def _source(path: str, chosen: dict[str, Any]) -> Source:
    file: dict[str, Any] = {"path": path}
    for key, value in chosen.items():
        section, _, name = key.rpartition(".")
        (file.setdefault(section, {}) if section else file)[name] = value
    tree = {"source": {"file": file, "schema": "infer"}, "destination": {"table": "sample"}}
    return Source(Settings.model_validate(tree), {})
