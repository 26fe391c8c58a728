"""Draws simple conditions on the columns of `tests/support/conditions.py`."""

from icefeed.conditions.syntax import NotSimple
from tests.support.conditions import compiled

NUMBERS = (
    ["i", "L", "batch.f", "f", "d", "price", "wide", "user.id", "BATCH.`user`.ID"],
    [
        *("0", "1", "-1", "- 1.5", "0.1", ".5", "1.", "1.010", "-0.0", "1e-1", "-0E0", "1e300"),
        *("16777216", "16777217", "2147483648", "-2147483648", "9007199254740993", "2.5"),
        *("9007199254740992e0", "9223372036854775807", "9223372036854775808"),
        *("1.000000000000000001", "0.10000000149011612", "1.0000000000000000000001"),
    ],
)
TEXTS = (
    ["s", "S", "`Größe x`", "user.name"],
    [
        *("''", "'a'", '"A"', "'a '", "'a' \"b\"", r"'a\nb'", r"'a\\b'", r"'a\_b'", r"'it\'s'"),
        *('"it\'s"', "'é'", r"'\u00e9'", "'😀'", "'\uffee'", r"'\0'", "'a\n'"),
    ],
)
TIMES = (
    ["date", "at", "local"],
    [
        *("DATE '2026-01-05'", "date'1500-03-01'", "'2026-01-05'", "'2026-01-05 08:00:00'"),
        *("TIMESTAMP '2026-01-05'", "TIMESTAMP '2026-07-01 12:00:00'", "'2026-01-05T00:00:00Z'"),
        *("TIMESTAMP '2026-01-05T09:00:00+01:00'", "timestamp '1969-12-31 23:59:59.5'"),
        *("TIMESTAMP_NTZ '2026-01-05 00:00:00.000001'", "TIMESTAMP_LTZ '1500-03-01 00:00:00Z'"),
    ],
)
FAMILIES = [*[NUMBERS] * 4, *[TEXTS, TIMES] * 2, (["b", "(i > 0)"], ["true", "FALSE"])]
OPERATORS = ["=", "==", "!=", "<>", "<", "<=", ">", ">=", "<=>", "IS DISTINCT FROM"]
PATTERN_PARTS = ["a", "a", "b", "%", "%", "_", "é", ".", r"\_", r"\%", r"\\\\", r"\n", "!_"]


def drawn_predicate(draw):
    columns, literals = draw.choice(FAMILIES)
    column = draw.choice(columns)
    maybe_not = draw.choice(["", "NOT "])

    def value():
        return draw.choice(draw.choices([literals, columns, ["NULL"]], [14, 5, 1])[0])

    match draw.choice(["compare"] * 5 + ["reversed", "in", "in", "between", "like", "like", "is"]):
        case "compare":
            return f"{column} {draw.choice(OPERATORS)} {value()}"
        case "reversed":
            return f"{value()} {draw.choice(OPERATORS)} {value()}"
        case "in":  # Spark makes a set of a list of more than ten.
            count = draw.choice([1, 2, 3, 12])
            items = (
                draw.sample(literals * 6, count) if count > 3 else [value() for _ in range(count)]
            )
            return f"{column} {maybe_not}IN ({', '.join(items)})"
        case "between":
            return f"{column} {maybe_not}BETWEEN {value()} AND {value()}"
        case "like":
            pattern = "".join(draw.choices(PATTERN_PARTS, k=draw.randrange(4)))
            escape = draw.choice(["", "", " ESCAPE '!'"])
            return f"{draw.choice(TEXTS[0])} {maybe_not}LIKE '{pattern}'{escape}"
    operand = draw.choice([column, "user", "tags", "NULL"])
    return draw.choice([f"{operand} IS {maybe_not}NULL", "b", "bytes < raw"])


def drawn_condition(draw):
    first, second, third = (drawn_predicate(draw) for _ in range(3))
    combined = [
        f"NOT {first} AND {second}",
        f"{first} OR {second} AND {third}",
        f"NOT ({first} OR /* and */ {second}) -- not {len(third)}",
    ]
    return draw.choice([first] * 9 + combined)


def simple_conditions(draw, count, zone):
    conditions = {}
    while len(conditions) < count:
        text = drawn_condition(draw)
        try:
            conditions[text] = compiled(text, zone)
        except NotSimple:
            continue
    return conditions
