"""Runs SQL in a session of icefeed's own, so that no setting or view reaches the user's session."""

import re
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from pyspark.sql import DataFrame, SparkSession

from icefeed.engines.spark.conf import session_conf
from icefeed.engines.spark.jvm import analyzed_plan, clone_session
from icefeed.engines.spark.versions import activate, frame_from_plan
from icefeed.schema.types import Field

ZONE_KEY = "spark.sql.session.timeZone"
_CATALOG = re.compile(r"spark\.sql\.catalog\.[^.]+")


def quoted(*parts: str) -> str:
    """Quotes a name, or a path of names. Only a SqlSession leaves a `${...}` in it alone."""
    return ".".join("`" + part.replace("`", "``") + "`" for part in parts)


def string_literal(text: str) -> str:
    """Quotes a text, for a statement that is given to `SqlSession.run_own`."""
    return "'" + text.replace("\\", "\\\\").replace("'", "\\'") + "'"


def default_sql(field: Field) -> str:
    """Returns SQL that casts to the field's default, whatever the settings say about literals."""
    if (value := field.default) is None:
        return "NULL"
    if isinstance(value, bytes):
        return f"X'{value.hex()}'"
    return f"CAST(X'{str(value).encode().hex()}' AS STRING)"


def parenthesized(expression: str) -> str:
    """Puts a user's SQL in parentheses, on lines of its own, since it may end in a comment."""
    return f"(\n{expression}\n)"


class SqlSession:
    """A copy of a Spark session, with its functions and views. Call it to run a statement."""

    def __init__(
        self, parent: SparkSession, set_up: Callable[[SparkSession], None] | None = None
    ) -> None:
        """`set_up` sets the current catalog and schema, once a user's SQL needs them."""
        self._parent = parent
        self._set_up = set_up
        self.spark = clone_session(parent)
        java_conf = self.spark._jsparkSession.sessionState().conf()
        # Iceberg's cache expires after the last access, so a joined table would stay stale.
        for key, value in session_conf(parent).items():
            if _CATALOG.fullmatch(key) and "iceberg" in value:
                java_conf.setConfString(f"{key}.cache-enabled", "false")
        java_conf.setConfString("spark.sql.variable.substitute", "false")

    def __call__(self, statement: str) -> DataFrame:
        return self.spark.sql(statement)

    def run_own(self, statement: str) -> DataFrame:
        """Runs a statement that is all icefeed's, whose literals no user's setting may change."""
        with self.setting({"spark.sql.parser.escapedStringLiterals": "false"}):
            return self(statement)

    def use_feeds_schema(self) -> None:
        """Makes unqualified names mean the tables of the feed's schema."""
        if self._set_up:
            with self._active():
                self._set_up(self.spark)
        self._set_up = None

    def parse(self, statement: str) -> Any:
        with self._active():
            return self.parser.parsePlan(statement)

    @contextmanager
    def _active(self) -> Iterator[None]:
        """Makes this the active session, from which catalogs and the parser take their settings."""
        activate(self.spark)
        try:
            yield
        finally:
            activate(self._parent)

    @property
    def parser(self) -> Any:
        return self.spark._jsparkSession.sessionState().sqlParser()

    def frame(self, plan: Any) -> DataFrame:
        """Returns the frame of a logical plan in this session. A command is run at once."""
        return frame_from_plan(self.spark, plan)

    @contextmanager
    def view(self, frame: DataFrame, name: str | None = None) -> Iterator[str]:
        """Yields the name of a temporary view of the frame, which may be of any session.

        A query that has been analysed keeps working after the view is dropped.
        """
        name = name or f"icefeed_{uuid.uuid4().hex}"
        self.frame(analyzed_plan(frame)).createOrReplaceTempView(name)
        try:
            yield name
        finally:
            self.spark._jsparkSession.sessionState().catalog().dropTempView(name)

    def select(self, frame: DataFrame, columns: str, rest: str = "", alias: str = "t") -> DataFrame:
        """Runs a SELECT on the frame. `rest` is what follows FROM, such as a WHERE clause."""
        with self.view(frame) as view:
            return self(f"SELECT {columns} FROM {view} AS {alias} {rest}")

    @contextmanager
    def setting(self, values: Mapping[str, str | None]) -> Iterator[None]:
        """Applies settings for the time of the block. None unsets a key."""
        before = {key: self.spark.conf.get(key, None) for key in values}
        self._set(values)
        try:
            yield
        finally:
            self._set(before)

    def _set(self, values: Mapping[str, str | None]) -> None:
        conf = self.spark.conf
        for key, value in values.items():
            if value is None:
                conf.unset(key)
            else:
                conf.set(key, value)
