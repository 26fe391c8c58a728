"""The settings of Spark's session that the meaning of a condition depends on."""

from collections.abc import Mapping
from dataclasses import dataclass

ZONE_KEY = "spark.sql.session.timeZone"
# Conditions are compiled as Spark reads them with these values, which are its defaults.
_ASSUMED = {
    "spark.sql.caseSensitive": "false",
    "spark.sql.parser.escapedStringLiterals": "false",
    "spark.sql.parser.quotedRegexColumnNames": "false",
    "spark.sql.ansi.doubleQuotedIdentifiers": "false",
    "spark.sql.ansi.enforceReservedKeywords": "false",
    "spark.sql.timestampType": "timestamp_ltz",
    "spark.sql.session.collation.default": "utf8_binary",
    "spark.sql.legacy.exponentLiteralAsDecimal.enabled": "false",
    "spark.sql.legacy.typeCoercion.datetimeToString.enabled": "false",
}


@dataclass(frozen=True)
class SessionSettings:
    zone: str | None = "UTC"
    """The zone of a timestamp literal that names none, or None if only the JVM knows it."""
    unusual_key: str | None = None
    """A setting under which only Spark knows what a condition means."""

    @classmethod
    def of(cls, conf: Mapping[str, str], *, is_on_spark: bool) -> "SessionSettings":
        """Reads Spark's settings. The local engine has the default of icefeed's own Spark, UTC."""
        unusual = (key for key, usual in _ASSUMED.items() if conf.get(key, usual).lower() != usual)
        return cls(conf.get(ZONE_KEY, None if is_on_spark else "UTC"), next(unusual, None))
