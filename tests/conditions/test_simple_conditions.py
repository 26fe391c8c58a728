"""Which conditions are simple, and what they mean."""

import pickle
import subprocess
import sys
from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pytest

from icefeed.conditions.compiler import compile_condition
from icefeed.conditions.session import SessionSettings
from icefeed.conditions.syntax import NotSimple
from icefeed.errors import ConfigError
from icefeed.schema.types import plain_arrow
from tests.support.conditions import SCHEMA, answers, compiled

NAN = float("nan")
MIDNIGHT = datetime(2026, 1, 5, tzinfo=UTC)


def answer(text, row, zone="UTC"):
    rows = pa.RecordBatch.from_pylist([row], pa.schema(plain_arrow(SCHEMA)))
    (only,) = answers(pickle.loads(pickle.dumps(compiled(text, zone))), rows)
    return only


@pytest.mark.parametrize(
    ("text", "row", "expected"),
    [
        ("i > 0", {}, None),
        ("i > 0 OR true", {}, True),
        ("NOT (i > 0 AND false)", {}, True),
        ("NOT i = 1 AND b OR i = 1", {"i": 1, "b": False}, True),
        ("i NOT IN (1, NULL)", {"i": 2}, None),
        ("i NOT IN (1, NULL)", {"i": 1}, False),
        ("i NOT IN (1)", {}, None),
        ("i <=> NULL", {}, True),
        ("i IS DISTINCT FROM 1", {}, True),
        ("i BETWEEN -1 AND 1.5", {"i": 1}, True),
        ("d = d AND d > 1e308", {"d": NAN}, True),
        ("d = 0 AND NOT d < 0", {"d": -0.0}, True),
        ("f = 0.1", {"f": 0.1}, False),
        ("d = 0.1", {"d": 0.1}, True),
        ("price < 0.105", {"price": Decimal("0.10")}, True),
        ("i < 2147483648", {"i": 2**31 - 1}, True),
        ("l = 9007199254740992", {"l": 2**53 + 1}, False),
        ("l = 9007199254740992e0", {"l": 2**53 + 1}, True),
        (r"""s = 'it\'s' "\n\u00e9" -- joined""", {"s": "it's\né"}, True),
        ("s < '😀'", {"s": "\uffee"}, True),
        ("s LIKE 'a_b'", {"s": "a\nb"}, True),
        ("s LIKE '_'", {"s": "😀"}, True),
        ("s LIKE 'a'", {"s": "a\n"}, False),
        ("s LIKE 'a.%'", {"s": "ab"}, False),
        (r"s NOT LIKE 'a\_b'", {"s": "axb"}, True),
        ("s LIKE 'a!%' ESCAPE '!'", {"s": "a%"}, True),
        ("Batch.USER.name = `Größe x`", {"user": {"Name": "a"}, "Größe x": "a"}, True),
        ("user.id IS NULL AND tags IS NOT NULL", {"tags": []}, True),
        ("date >= '2026-01-05'", {"date": date(2026, 1, 5)}, True),
        ("at = TIMESTAMP '2026-01-05 01:00:00+01:00'", {"at": MIDNIGHT}, True),
    ],
)
def test_a_condition_means_what_it_does_in_spark(text, row, expected):
    assert answer(text, row) is expected


def test_a_time_without_a_zone_is_in_the_sessions():
    assert answer("at = TIMESTAMP '2026-01-05 09:00:00'", {"at": MIDNIGHT}, "Asia/Tokyo")
    assert answer("at > DATE '2026-01-05'", {"at": MIDNIGHT}, "Asia/Tokyo")
    with pytest.raises(NotSimple, match="no certain time"):
        compiled("at > '2026-10-25 02:30:00'", "Europe/Berlin")
    with pytest.raises(NotSimple, match="timeZone, which is not set"):
        compiled("at > '2026-01-05'", zone=None)


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("length(s) > 1", r"calls length\(\)"),
        ("i % 2 = 0", "has '%'"),
        ("i -1 = 0", "has '-'"),
        ("i = 1L", "has '1L'"),
        ("at < current_timestamp", "has CURRENT_TIMESTAMP"),
        ("s = 'it''s'", "doubled quote"),
        (r"s = '\101'", "escape"),
        ("s = r'a'", "has"),
        (r"s LIKE 'a\\b'", "lone escape"),
        ("s RLIKE 'a'", "form"),
        ("i = 1 IS NULL", "form"),
        ("b IS TRUE", "form"),
        ("i IN (1,)", "form"),
        ("i IN (SELECT 1)", "has SELECT"),
        ("i BETWEEN 1 2", "form"),
        ("i NOT NULL", "form"),
        ("i NOT IS NULL", "form"),
        ("i >", "form"),
        ("b b", "form"),
        ("-- nothing", "form"),
        ("true) OR (false", "form"),
        ("b; b", "has ';'"),
        ("i = '1'", r"compares i \(int\) with '1' \(string\)"),
        ("f = 16777217", "compares"),
        ("price < d", "compares"),
        ("wide < 0.0000000000000000001", "compares"),
        ("date < at", "compares"),
        ("at IN ('2026-01-05')", "compares"),
        ("tags = tags", "compares"),
        ("d IN (0, 1)", "-0"),
        ("date = '2026-1-5'", "ISO"),
        ("tags.x = 1", "looks into the array"),
        ("`GRÖSSE X` = 'a'", "spells"),
    ],
)
def test_whatever_is_in_doubt_is_left_to_spark(text, why):
    with pytest.raises(NotSimple, match=why):
        compiled(text)


def test_a_setting_that_changes_the_meaning_leaves_it_to_spark():
    session = SessionSettings.of({"spark.sql.caseSensitive": "TRUE"}, is_on_spark=True)
    with pytest.raises(NotSimple, match=r"depends on spark\.sql\.caseSensitive"):
        compile_condition("transform.where", "i > 0", {"batch": SCHEMA}, session)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("prize > 0", "`prize` cannot be resolved. Did you mean `price`"),
        ("batch.prize > 0", "`prize` cannot be resolved in batch.prize"),
        ("user.nam IS NULL", "Did you mean `Name`"),
        ("i.x = 1", "has no members"),
        ("s", "not boolean"),
        ("b AND i", "not boolean"),
    ],
)
def test_a_mistake_is_reported_at_its_key(text, message):
    with pytest.raises(ConfigError, match=rf"^transform\.where: .*{message}"):
        compiled(text)


def test_a_config_without_a_condition_does_not_import_the_parser(feed):
    feed.set("destination { mode = upsert, keys = id }").upload("a", [1])
    program = (
        "import sys, icefeed\n"
        "if __name__ == '__main__':\n"
        "    icefeed.Feed.from_file(sys.argv[1]).preview()\n"
        "    sys.exit('sqlglot' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program, feed.conf], check=True)
