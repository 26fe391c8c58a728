"""XML as programs and people write it."""

import pytest

from icefeed.errors import BrokenFile
from icefeed.formats import xml
from tests.support.reading import read, schema_of

ITEMS = schema_of(id="int", name="string")
TWO = '<item id="1"><name>Zoë &amp; Al</name></item>\n'
TWO += '<item id="2"><name><![CDATA[<b>]]></name></item>'
XSI = 'xmlns:xsi="http://www.w3.org/2001/XMLSchema-instance"'


def items(data, schema=ITEMS, **options):
    return read(data, schema, "xml", row_tag="item", **options)


def one(inner, **types):
    got = items(f"<all {XSI}><item>{inner}</item></all>", schema_of(**types))
    return got.rows[0] if got.rows else got.rejects[0].cause.field


@pytest.mark.parametrize(
    "data",
    [
        TWO,
        f"<a><head>x</head><b>{TWO}</b></a>",
        f'\n <?xml version="1.0"?><?style x?><!-- <item id="9"/> --><all xmlns="urn:x">{TWO}</all>',
        f'<!DOCTYPE all SYSTEM "a>b.dtd" [<!ELEMENT all ANY>]>\n<all>{TWO}</all>',
        f'<x:all xmlns:x="urn:x">{TWO}</x:all>'.replace("item", "x:Item").replace("id=", "x:id="),
        f"<all>{TWO}</all>".replace("Zoë &amp; Al", "\r\n    Zo&#235; &amp; <!-- c -->Al\r\n  "),
        f'<?xml version="1.0" encoding="ISO-8859-1"?><all>{TWO}</all>'.encode("latin-1"),
        f'<?xml version="1.0" encoding="UTF-16"?><all>{TWO}</all>'.encode("utf-16"),
        f'<?xml version="1.0" encoding="utf-16"?><all>{TWO}</all>'.encode(),
        f"<all>{TWO}</all>".encode("utf-8-sig"),
    ],
)
def test_the_same_rows_however_the_file_is_written(data, monkeypatch):
    monkeypatch.setattr(xml, "_STEP_BYTES", 100)
    assert items(data).rows == [{"id": 1, "name": "Zoë & Al"}, {"id": 2, "name": "<b>"}]


STRUCT = {
    "type": "struct",
    "properties": [{"name": "value", "type": "int"}, {"name": "unit", "type": "string"}],
}


@pytest.mark.parametrize(
    ("inner", "type_", "value"),
    [
        ("<v> a </v>", "string", " a "),
        ("<v/>", "int", None),
        ('<v xsi:nil="true"/>', "int", None),
        ('<v unit="kg">5</v>', "int", 5),
        ('<v value="5"/>', "int", 5),
        ('<v unit="kg">5</v>', STRUCT, {"value": 5, "unit": "kg"}),
        ("<v>5</v>", STRUCT, {"value": 5, "unit": None}),
        ('<w unit="kg">5</w>', {"type": "string", "from": "w.unit"}, "kg"),
        ("<v>a <b>bold</b> word</v>", "string", "a bold word"),
        ("<v>a</v>", "array", ["a"]),
        ("<v>a</v><w/><v>b</v>", "array", ["a", "b"]),
        ("<v><tag>a</tag></v>", "array", ["a"]),
        ("<v><tag>a</tag><tag>b</tag></v>", "array", ["a", "b"]),
        (
            "<v><unit>g</unit></v>",
            {"type": "array", "items": STRUCT},
            [{"value": None, "unit": "g"}],
        ),
        (
            '<v><w unit="g">1</w></v>',
            {"type": "array", "items": STRUCT},
            [{"value": 1, "unit": "g"}],
        ),
        ("<v><a>1</a><b>2</b></v>", "map", [("a", "1"), ("b", "2")]),
    ],
)
def test_an_element_takes_the_shape_of_its_field(inner, type_, value):
    assert one(inner, v=type_) == {"v": value}


def test_no_value_is_dropped_in_silence():
    assert one("<v>1</v><v>2</v>", v="int") == "v"
    got = items('<item id="1"><name lang="de">A</name><more/></item>')
    assert got.found.unknown_fields == {"name.lang", "more"}


@pytest.mark.parametrize("with_text", [True, False])
def test_a_reject_has_its_line_and_loads_again(with_text):
    text = '<?xml version="1.0"?>\n<all xmlns="urn:x">\n' + '<item id="1"/>\n' * 70_000
    text += '<item id="x">\n<name>Zoë</name></item></all>'
    got = items(text)
    assert (len(got.rows), got.rejected) == (70_000, [(70_003, "id")])
    again = items(text, schema_of(id="string", name="string"), kept=got.kept(with_text))
    assert again.rows == [{"id": "x", "name": "Zoë"}]


@pytest.mark.parametrize(
    "dtd",
    [
        '<!ENTITY e "inner">',
        '<!ENTITY e SYSTEM "file://{secret}">',
        '<!ENTITY % p SYSTEM "file://{secret}">%p;',
    ],
)
@pytest.mark.parametrize(
    "item", ['<item id="1"><name>&e;</name></item>', '<item id="1" name="&e;"/>']
)
@pytest.mark.parametrize("before", ["", "<first/>"])
def test_no_entity_is_resolved(tmp_path, dtd, item, before):
    (secret := tmp_path / "secret").write_text('<!ENTITY e "secret">')
    with pytest.raises(BrokenFile, match="Entities of a DTD are never resolved"):
        items(f"{before}<!DOCTYPE all [{dtd.format(secret=secret)}]><all>{item}</all>")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (f"<all>{TWO}", "cut off"),
        (f"<all>{TWO}</all>".encode("cp1252"), "source.file.encoding"),
        ('<all><row id="1"/></all>', "no element item, but 'row'"),
        ("id,name\n1,a\n", "no element item"),
        ('<?xml version="1.0" encoding="hex"?><all/>', "is not known"),
        ("<item>" + "<a/>" * 600_000 + "</item>", "a row has over 500,000 elements"),
    ],
    ids=range(6),
)
def test_a_file_that_cannot_be_read_says_why(data, message):
    with pytest.raises(BrokenFile, match=message):
        items(data)


def test_an_empty_root_has_no_rows_and_a_row_too_deep_costs_only_itself():
    assert items('<?xml version="1.0"?>\n<all count="0">\n</all>\n').rows == []
    got = items(f'{TWO}<item id="3">{"<a>" * 200}{"</a>" * 200}</item>')
    assert (got.column("id"), got.rejects[0].cause.code) == ([1, 2], "too_large")
