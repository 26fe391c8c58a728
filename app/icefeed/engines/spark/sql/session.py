"""SQL in a session of icefeed's own, so that no setting or view reaches the user's session."""

import re
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from pyspark.sql import DataFrame, SparkSession

from icefeed.engines.spark.conf import settings_of
from icefeed.engines.spark.jvm import clone_session
from icefeed.engines.spark.versions import activate, frame_from_plan
from icefeed.schema.types import Field

ZONE_KEY = "spark.sql.session.timeZone"
_CATALOG = re.compile(r"spark\.sql\.catalog\.[^.]+")


def quoted(*parts: str) -> str:
    """A name, or a path of names. Only a SqlSession leaves a `${...}` in it alone."""
    return ".".join("`" + part.replace("`", "``") + "`" for part in parts)


def string_literal(text: str) -> str:
    """A literal, for a statement that is given to `SqlSession.run_own`."""
    return "'" + text.replace("\\", "\\\\").replace("'", "\\'") + "'"


def default_sql(field: Field) -> str:
    """As text that casts to the field's type, in a form that no setting bends."""
    if (value := field.default) is None:
        return "NULL"
    if isinstance(value, bytes):
        return f"X'{value.hex()}'"
    return f"CAST(X'{str(value).encode().hex()}' AS STRING)"


def parenthesized(expression: str) -> str:
    """A user's expression, which may end in a comment."""
    return f"(\n{expression}\n)"


class SqlSession:
    """It has the functions and views of its parent."""

    def __init__(
        self, parent: SparkSession, set_up: Callable[[SparkSession], None] | None = None
    ) -> None:
        """`set_up` gives bare names their meaning, once a user's SQL needs that."""
        self._parent, self._set_up = parent, set_up
        self.spark = clone_session(parent)
        conf, own = settings_of(parent), self.spark._jsparkSession.sessionState().conf()
        # Iceberg's cache expires after the last access, so a joined table would stay stale.
        for key in (key for key in conf if _CATALOG.fullmatch(key) and "iceberg" in conf[key]):
            own.setConfString(f"{key}.cache-enabled", "false")
        own.setConfString("spark.sql.variable.substitute", "false")

    def __call__(self, statement: str) -> DataFrame:
        return self.spark.sql(statement)

    def run_own(self, statement: str) -> DataFrame:
        """For SQL that is all icefeed's, whose literals no setting may bend."""
        with self.setting({"spark.sql.parser.escapedStringLiterals": "false"}):
            return self(statement)

    def use_bare_names(self) -> None:
        if self._set_up:
            with self._active():
                self._set_up(self.spark)
        self._set_up = None

    def parsed(self, statement: str) -> Any:
        with self._active():
            return self.parser.parsePlan(statement)

    @contextmanager
    def _active(self) -> Iterator[None]:
        """Catalogs and the parser take their settings from the active session."""
        activate(self.spark)
        try:
            yield
        finally:
            activate(self._parent)

    @property
    def parser(self) -> Any:
        return self.spark._jsparkSession.sessionState().sqlParser()

    def frame(self, plan: Any) -> DataFrame:
        return frame_from_plan(self.spark, plan)

    @contextmanager
    def view(self, frame: DataFrame, name: str | None = None) -> Iterator[str]:
        """A frame of any session, under a name. A query keeps it once it has been analysed."""
        name = name or f"icefeed_{uuid.uuid4().hex}"
        self.frame(frame._jdf.queryExecution().analyzed()).createOrReplaceTempView(name)
        try:
            yield name
        finally:
            self.spark._jsparkSession.sessionState().catalog().dropTempView(name)

    def select(self, frame: DataFrame, columns: str, rest: str = "", alias: str = "t") -> DataFrame:
        with self.view(frame) as view:
            return self(f"SELECT {columns} FROM {view} AS {alias} {rest}")

    @contextmanager
    def setting(self, values: Mapping[str, str | None]) -> Iterator[None]:
        conf = self.spark.conf
        before = {key: conf.get(key, None) for key in values}
        for key, value in values.items():
            conf.unset(key) if value is None else conf.set(key, value)
        try:
            yield
        finally:
            for key, old in before.items():
                conf.unset(key) if old is None else conf.set(key, old)
