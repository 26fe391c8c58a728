"""A simple condition gives the answers that Spark gives."""

import random

import pyarrow as pa
import pytest

from tests.support.conditions import answers, drawn_rows
from tests.support.drawn_conditions import simple_conditions


@pytest.mark.platform
@pytest.mark.parametrize(
    ("seed", "zone", "is_ansi", "count"),
    [
        (1, "UTC", True, 400),
        (2, "Europe/Berlin", False, 400),
        pytest.param(3, "UTC", False, 3000, marks=pytest.mark.long),
        pytest.param(4, "America/St_Johns", True, 3000, marks=pytest.mark.long),
    ],
)
def test_drawn_conditions_have_sparks_answers(spark, seed, zone, is_ansi, count):
    from icefeed.engines.spark.sql.session import SqlSession, parenthesized
    from icefeed.engines.spark.versions import from_arrow, to_arrow

    draw = random.Random(seed)
    rows = drawn_rows(draw, 200)
    conditions = simple_conditions(draw, count, zone)
    numbered = rows.append_column("n", pa.array(range(len(rows))))
    # Spark does not optimise a condition on local rows, as it does one on a batch.
    frame = from_arrow(spark, numbered).coalesce(1).localCheckpoint()
    sql = SqlSession(spark)
    settings = {"spark.sql.session.timeZone": zone, "spark.sql.ansi.enabled": str(is_ansi).lower()}
    selected = ", ".join(f"{parenthesized(text)} AS c{at}" for at, text in enumerate(conditions))
    with sql.setting(settings):
        sparks = to_arrow(sql.select(frame, f"n, {selected}", alias="batch")).sort_by("n")

    differing = [
        text
        for at, (text, condition) in enumerate(conditions.items())
        if answers(condition, rows) != sparks[f"c{at}"].to_pylist()
    ]
    assert differing == []
