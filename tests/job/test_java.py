import pytest

from icefeed.engines.spark.java import find_java
from icefeed.errors import IcefeedError


@pytest.mark.parametrize(
    ("says", "message"),
    [
        ('java version "1.8.0_402"', "is Java 8"),
        ('openjdk version "25" 2025-09-16', "is Java 25"),
        ("Unable to locate a Java Runtime.", "does not run"),
    ],
)
def test_a_java_that_spark_cannot_use_is_named(tmp_path, monkeypatch, says, message):
    java = tmp_path / "bin" / "java"
    java.parent.mkdir()
    java.write_text(f"#!/bin/sh\necho '{says}' >&2\n")
    java.chmod(0o755)
    monkeypatch.setenv("JAVA_HOME", str(tmp_path))
    with pytest.raises(IcefeedError, match=f"{message}. Install Java 17 or 21"):
        find_java()
