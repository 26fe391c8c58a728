"""One row never decides how another is read, and neither does the way a file is cut."""

import random
from unittest import mock

import pytest

from icefeed.errors import BrokenFile
from icefeed.formats.bytes import streams
from tests.support.reading import read, schema_of
from tests.support.seeds import seed_count

pytestmark = pytest.mark.slow
SCHEMA = schema_of(id="int", text="string", sum="double", units="bigint", day="date")
SEEDS = range(seed_count(40))
NUMBERS = {
    ".": ["7", "1.234", "2.500", "0.5", "1,234", "1,234.5", ""],
    ",": ["7", "1.234", "1,234", "1,5", "1.234,5", "1.234.567", ""],
}
DAYS = {
    "day": ["03/04/2026", "13/04/2026", "2026-01-05", ""],
    "month": ["03/04/2026", "04/13/2026", "2026-01-05", ""],
}
TEXTS = ["a", "C:\\\\tmp", "é", " b", "x,y;z", 'say "hi"', "two\nlines", "'q'", ""]


def csv_lines(rng):
    """Returns a header or none, good rows in one style, and bad rows in any."""
    delimiter = rng.choice(",;\t|")
    escape = rng.choice('""\\')
    pad = " " if rng.random() < 0.2 else ""
    end = delimiter if rng.random() < 0.2 else ""
    numbers = rng.sample(NUMBERS[rng.choice(".,")], 3)
    days = rng.sample(DAYS[rng.choice(["day", "month"])], 2)

    def line(cells, delimiter=delimiter, escape=escape, pad=pad, end=end):
        def written(cell):
            is_plain = not set(cell) & set(f'{delimiter}"\n\\')
            return cell if is_plain else '"' + cell.replace('"', escape + '"') + '"'

        return ((delimiter + pad).join(map(written, cells)) + end).encode()

    def good(id_):
        units = rng.choice(["1", "1.000", "1,000", "2"])
        return line([str(id_), rng.choice(TEXTS), rng.choice(numbers), units, rng.choice(days)])

    def bad():
        wild = [rng.choice(NUMBERS["."] + NUMBERS[","]) for _ in range(2)]
        day = rng.choice([*DAYS["day"], *DAYS["month"], "99/01/2026"])
        cells = [rng.choice(["3,4", "4000000000", "1.5"]), rng.choice(TEXTS), *wild, day]
        return rng.choice(
            [
                line(cells),
                line(cells, end=""),
                line(cells, escape="\\", pad=rng.choice(["", " "])),
                line(cells[:2], end=""),
                line([*cells, "", ""]),
                line([*cells[:1], "a", "1", "1", ""], rng.choice(",;\t|")),
                line(cells).replace(b"a", b"\xa0"),
            ]
        )

    header = [(delimiter + pad).join(SCHEMA.by_name).encode()] if rng.random() < 0.7 else []
    return header, [good(id_) for id_ in range(rng.randint(1, 6))], [bad() for _ in range(3)]


def json_lines(rng):
    good = ['{"id":%d}', '{"id":%d,"sum":1.5,"x":[1]}', '{"ID":"%d","day":"13/04/2026"}']
    bad = [
        "x",
        "[",
        "{",
        '{"id":7,"child":',
        '{"id":[',
        '[{"id":"x"},',
        '{"id":"x"}',
        "}",
        '{"id":"',
    ]
    bad += ['{"id":7,"child":\n  {"id":99}\n]', '{"id":1e99}', '{"text":"\xff","id":8}']
    rows = [(rng.choice(good) % id_).encode() for id_ in range(rng.randint(2, 6))]
    drawn = [rng.choice(bad) for _ in range(3)]
    if '{"id":7,"child":' in drawn:  # With a brace, it could make one valid record of a good row.
        drawn = [line for line in drawn if line != "}"]
    return [], rows, [line.encode("latin-1") for line in drawn]


def files(format_, seed):
    """Returns a file without its bad rows, the file with them, and the options to read either."""
    rng = random.Random(seed)
    header, good, bad = (csv_lines if format_ == "csv" else json_lines)(rng)
    mixed = list(good)
    for row in bad:
        mixed.insert(rng.randint(0, len(mixed)), row)
    options = {"header": bool(header)} if format_ == "csv" else {}
    return *(b"\n".join([*header, *rows]) + b"\n" for rows in (good, mixed)), options


def outcome(data, format_, **options):
    """Returns the rows and the rejects, or the message if the file fails."""
    try:
        result = read(data, SCHEMA, format_, **options)
    except BrokenFile as error:
        return str(error)
    return result.rows, sorted(
        (reject.record.line, reject.record.text) for reject in result.rejects
    )


FORMATS = pytest.mark.parametrize("format_", ["csv", "json"])


@FORMATS
def test_rows_that_are_rejected_change_no_other_row(format_):
    loaded = 0
    for seed in SEEDS:
        clean, mixed, options = files(format_, seed)
        alone, among_bad = (outcome(data, format_, **options) for data in (clean, mixed))
        if isinstance(alone, str):
            assert alone == among_bad, (mixed, among_bad)
        else:
            assert alone[0] == among_bad[0], (mixed, among_bad)
            loaded += len(alone[0])
    assert loaded > len(SEEDS)


@FORMATS
def test_the_size_of_a_block_changes_nothing(format_):
    for seed in SEEDS:
        _, mixed, options = files(format_, seed)
        whole = outcome(mixed, format_, **options)
        with mock.patch.object(streams, "BLOCK_BYTES", 9 + seed % 40):
            assert outcome(mixed, format_, **options) == whole, mixed


def test_ranges_of_json_lines_add_up_to_the_file():
    for seed in SEEDS:
        _, mixed, _ = files("json", seed)
        whole = read(mixed, SCHEMA, "json", span=(0, len(mixed)))
        cut = 1 + seed % (len(mixed) - 1)
        with mock.patch.object(streams, "BLOCK_BYTES", 9 + seed % 40):
            halves = [read(mixed, SCHEMA, "json", span=s) for s in ((0, cut), (cut, len(mixed)))]
        assert [row for half in halves for row in half.rows] == whole.rows, (mixed, cut)
        assert sum(len(half.rejects) for half in halves) == len(whole.rejects)


@pytest.mark.parametrize(
    ("name", "doubtful", "others"),
    [
        ("sum", "1.234", ["7", "0.5", "1,5"]),
        ("day", "03/04/2026", ["", "13/04/2026", "04/13/2026"]),
    ],
)
def test_a_column_is_read_one_way_through_a_whole_file(name, doubtful, others):
    seen = set()
    for seed in SEEDS:
        rng = random.Random(seed)
        cells = rng.choices([doubtful, *others], [5, 20, 1, 1], k=20)
        text = "".join(f"{int(cell == doubtful)}|{cell}\n" for cell in cells)
        with mock.patch.object(streams, "BLOCK_BYTES", 9 + seed % 40):
            result = outcome(f"id|{name}\n{text}", "csv")
        values = set() if isinstance(result, str) else {row[name] for row in result[0] if row["id"]}
        assert len(values) <= 1, cells
        seen |= values
    assert len(seen) == 2


@FORMATS
@pytest.mark.parametrize("with_text", [True, False])
def test_retry_with_an_unchanged_config_changes_nothing(format_, with_text):
    for seed in SEEDS:
        _, mixed, options = files(format_, seed)
        first = outcome(mixed, format_, **options)
        if not isinstance(first, str):
            kept = read(mixed, SCHEMA, format_, **options).kept(with_text)
            assert outcome(mixed, format_, kept=kept, **options) == ([], first[1]), mixed


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ('id,text,sum\n1,"say \\"hi\\" x",1\n4000000000,"C:\\\\tmp",1\n', ("C:\\tmp", 1)),
        ("id;text;sum\n1;a;1,5\n4000000000;b;1.234\n", ("b", 1234)),
        ("id,text,sum\n1,a,1\n4000000000,b,1.234\n", ("b", 1.234)),
        ("1, a, 1,\n2, b, 2,\n4000000000, c, 3,\n", ("c", 3)),
    ],
)
@pytest.mark.parametrize("with_text", [True, False])
def test_a_retried_row_is_read_as_its_neighbours_were(text, value, with_text):
    narrow, wide = (schema_of(id=type_, text="string", sum="double") for type_ in ("int", "bigint"))
    (row,) = read(text, wide, "csv", kept=read(text, narrow, "csv").kept(with_text)).rows
    assert (row["text"], row["sum"]) == value


def test_retry_finds_the_rows_once_records_path_names_their_array():
    text = '{"a":[{"id":1}]}\n{"b":[{"id":2},{"id":3}]}\n{"a":[]}\n'
    for with_text in (True, False):
        kept = read(text, SCHEMA, "json", records_path=("a",)).kept(with_text)
        assert read(text, SCHEMA, "json", kept=kept, records_path=("b",)).column("id") == [2, 3]
