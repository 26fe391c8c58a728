from concurrent.futures import ThreadPoolExecutor

import pytest
from pyparsing import ParserElement

from icefeed.config.hocon import read_hocon, without_nulls
from icefeed.errors import ConfigError


@pytest.fixture
def parse(tmp_path):
    def parse_text(text, *overrides, encoding="utf-8"):
        path = tmp_path / "a.conf"
        path.write_bytes(text.encode(encoding))
        return without_nulls(read_hocon(path, overrides).values)

    return parse_text


@pytest.mark.parametrize(
    "text",
    [
        *("7d", "512m", "10 seconds", "2d-data", "0000", "012345678901", "1.10", "NULL", "True"),
        *("decimal(12,2)", "bucket(16, id)", "s3://b/dt=1/", "data/**/*.{csv,gz}", "a+b@c?"),
        *("arn:aws:iam::1:role/x", "https://host/{account}/{queue}", "x[1].csv", "é"),
    ],
)
def test_an_unquoted_value_arrives_as_written(parse, text):
    assert parse(f"a = {text}\nb = [{text}, {text}] # note\nc {{ d: {text} }}") == {
        "a": text,
        "b": [text, text],
        "c": {"d": text},
    }


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_is_read(parse, encoding):
    text = 'a = 1\r\nb = """x\r\ny"""\r\n'
    assert parse(text, encoding=encoding) == {"a": "1", "b": "x\ny"}


def test_escapes_are_decoded_and_unknown_ones_kept(parse):
    assert parse(r'a = "\u0001\t\"\\ \d \ud83d\ude00 ${x}"') == {"a": '\x01\t"\\ \\d 😀 ${x}'}


def test_json_is_hocon(parse):
    assert parse('{"a":{"b":[1,true,{"c":null}]},"d":"x"}') == {
        "a": {"b": ["1", "true", {}]},
        "d": "x",
    }


def test_comments_and_empty_files(parse):
    assert parse("// one\na = x // two\n# three\nb = y# four\nc = [ # five\n]") == {
        "a": "x",
        "b": "y",
        "c": [],
    }
    assert parse("# nothing") == {}


def test_references_and_variables(parse, monkeypatch):
    monkeypatch.setenv("WHERE", 'x "y" 7d')
    text = 'root = /d\na = ${root}/in/${WHERE}\nb = 1\nb = ${?UNSET_ONE}\nc = ${root} "and" z'
    assert parse(text) == {"root": "/d", "a": '/d/in/x "y" 7d', "b": "1", "c": "/d and z"}


def test_objects_merge_and_lists_grow(parse):
    text = "base { x = 1 }\na = ${base} { y = 2 }\na.z = 3\no { l = [1] }\no.l += 2\no { l += [3] }"
    values = parse(text + "\nnew += 4")
    assert values["a"] == {"x": "1", "y": "2", "z": "3"}
    assert values["o"] == {"l": ["1", "2", "3"]}
    assert values["new"] == ["4"]


def test_a_dotted_spark_key_does_not_replace_its_prefix(parse):
    text = 'spark.c.x = A\nspark.c.x.type = B\nspark { c.x { uri = C }, "c.y" = D }'
    assert parse(text, "spark.c.x.type=E") == {
        "spark": {"c.x": "A", "c.x.type": "E", "c.x.uri": "C", "c.y": "D"}
    }


def test_overrides_are_plain_text_unless_they_open_a_structure(parse):
    values = parse("a { b = 1, c = 2, d = 3 }", r'a.b=x, "y" # \z', "a.c=[1, 2]", "a.d=null")
    assert values == {"a": {"b": r'x, "y" # \z', "c": ["1", "2"]}}


def test_an_included_file_is_read_with_the_same_care(parse, tmp_path):
    (tmp_path / "more.conf").write_text("{ size = 512m }")
    text = 'a { include "more.conf" }\ninclude required(file("more.conf"))'
    assert parse(text) == {"a": {"size": "512m"}, "size": "512m"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a = s3://b/p#x", "line 1: a # inside a value"),
        ('\na = "hunter2-secret', 'line 2: " is never closed'),
        ("a {\n b = 1", "line 1: this { is never closed"),
        ("a = [1\n}", r"line 1: this \[ is never closed"),
        ("{ a = 1 } }", "text after the closing brace"),
        ("a = 1 }", "expected a key"),
        ("a = day(ts", "a bracket in this value is never closed"),
        ("a = 1 b = 2", "two settings run together"),
        ("a =\nb = 2", "two settings run together"),
        ("a =", "a has no value"),
        ("a", "expected = or :"),
        ('a = "x" [1]', "joins text with a list"),
        ("a = ${b}\nb = ${a}", "Cannot resolve"),
        ('include "missing.conf"', "Cannot read the config .*missing.conf"),
        ('include "a.conf"', "form a loop"),
        ('include url("http://127.0.0.1:9/x")', "only a local file"),
        ('include "http://127.0.0.1:9/x"', "only a local file"),
    ],
)
def test_a_syntax_mistake_has_its_own_message_and_never_shows_the_line(parse, text, message):
    with pytest.raises(ConfigError, match=message) as raised:
        parse(text)
    assert "hunter2" not in str(raised.value)


def test_threads_can_read_configs_at_once():
    text = "a { b = json, c = 0 }\nd = [{ name: id, type: int }, { name: note }]\ne = 2"
    expected = read_hocon(text).values
    for _ in range(60):
        ParserElement.set_default_whitespace_chars(" \n\t\r")  # A race leaves them changed.
        with ThreadPoolExecutor(3) as pool:
            assert [tree.values for tree in pool.map(read_hocon, [text] * 3)] == [expected] * 3
