"""XML as programs and people write it."""

import io

import pytest

from icefeed.errors import BrokenFile
from icefeed.formats.bytes.compression import members
from icefeed.formats.plan import Findings, FormatOptions
from icefeed.formats.xml import XmlReader, events, likely_row_tag
from icefeed.schema.infer import decided_struct, observed_struct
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
    monkeypatch.setattr(events, "STEP_BYTES", 100)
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
        ("<item>" + "<a b='' c='' d=''/>" * 150_000 + "</item>", "a row has over 500,000 elements"),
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


def rows(inner, row_tag="item", **types):
    """The values of each row of a document, and the reason of each reject."""
    got = read(inner, schema_of(**types), "xml", row_tag=row_tag)
    return [tuple(row.values()) for row in got.rows] + [one.cause.reason for one in got.rejects]


def of(source, type_="string"):
    return {"type": type_, "from": source}


def feed_of(*inner):
    rows = "".join(f"<item>{one}</item>" for one in inner)
    return f'<rss xmlns:m="urn:m" xmlns:dc="urn:dc" {XSI}>{rows}</rss>'


def inferred(text):
    options = FormatOptions("xml", row_tag="item")
    member = next(members(io.BytesIO(text.encode()), FormatOptions("xml")))
    chunks = XmlReader(options).chunks(member, (), Findings())
    return [chunk.values(at) for chunk in chunks for at in range(chunk.length)]


NEWS = feed_of(
    "<m:title>Only</m:title><dc:creator>Al</dc:creator>",
    "<title>News</title><m:title>Photo</m:title>",
    "<title>More</title>",
)


def test_one_name_in_two_namespaces_is_two_fields():
    assert rows(NEWS, title="string", creator="string") == [
        (None, "Al"),
        ("News", None),
        ("More", None),
    ]
    assert rows(NEWS, title="string", photo=of("m:title")) == [
        (None, "Only"),
        ("News", "Photo"),
        ("More", None),
    ]
    assert rows(NEWS, title=of("m:title")) == [("Only",), ("Photo",), (None,)]
    assert inferred(NEWS)[1] == {"title": "News", "m:title": "Photo"}


def test_an_element_without_a_prefix_keeps_its_name_inside_a_foreign_row():
    text = '<dc:item xmlns="urn:x" xmlns:dc="urn:dc" xmlns:m="urn:m"><m:t>A</m:t><t>B</t></dc:item>'
    assert inferred(text) == [{"m:t": "A", "t": "B"}]


def test_markup_is_no_unknown_field_unless_it_has_values_of_its_own():
    text = feed_of("<name>On <i>it</i></name>")
    assert items(text, new_fields="reject").column("name") == ["On it"]
    got = items(feed_of('<name>On <a href="x">it</a></name>'))
    assert (got.column("name"), got.found.unknown_fields) == (["On it"], {"name.a"})


def test_of_two_foreign_namesakes_the_field_names_one():
    text = feed_of("<dc:title>A</dc:title><m:title>B</m:title>")
    assert rows(text, title="string") == [
        "title could be 'dc:title' or 'm:title'; name one in the field's `from`"
    ]
    assert rows(text, title=of("dc:title")) == [("A",)]


def test_a_namesake_that_comes_late_fails_the_file_until_the_first_has_a_field(monkeypatch):
    monkeypatch.setattr(events, "STEP_BYTES", 100)
    text = feed_of(*["<m:title>Photo</m:title>"] * 9, "<title>News</title>")
    with pytest.raises(BrokenFile, match="first rows have only 'm:title' for title"):
        rows(text, title="string")
    assert rows(text, title="string", photo=of("m:title"))[-2:] == [(None, "Photo"), ("News", None)]


def test_an_attribute_beside_an_element_of_its_name_is_another_field():
    text = '<all><item id="1" n="a"/><item id="2" n="b"><id>B</id></item></all>'
    assert rows(text, id="string", n="string") == [(None, "a"), ("B", "b")]
    assert rows(text, id="string", key=of("@id")) == [(None, "1"), ("B", "2")]
    assert rows('<all><item id="1"/><item><id>2</id></item></all>', id="int") == [(1,), (2,)]
    assert rows(feed_of('<v value="5">five</v>'), v="string", n=of("v.@value")) == [("five", "5")]
    assert inferred(feed_of('<v value="5">five</v>')) == [{"v": {"value": "five", "@value": "5"}}]


@pytest.mark.parametrize("with_text", [True, False])
def test_a_reject_keeps_the_names_that_its_file_has_shown(with_text):
    text = feed_of("<id>1</id><title>News</title>", "<id>x</id><m:title>Photo</m:title>")
    kept = items(text, schema_of(id="int", title="string")).kept(with_text)
    again = items(text, schema_of(id="string", title="string"), kept=kept)
    assert again.rows == [{"id": "x", "title": None}]


@pytest.mark.parametrize(
    ("inner", "text"),
    [
        ("<i>E. coli</i>", "E. coli"),
        ("<i>E.</i> <b>coli</b>", "E. coli"),
        ("one<br/>two", "one\ntwo"),
        ("<p>one</p><p>two</p>", "one\ntwo"),
        ("H<sub>2</sub>O", "H2O"),
        ("\n \xa0a\xa0\n", "\xa0a\xa0"),
        ("<a>1</a><b>2</b>", '{"a":"1","b":"2"}'),
        ("<gene>p53</gene>", '{"gene":"p53"}'),
    ],
)
def test_markup_gives_its_text_and_fields_give_json(inner, text):
    assert rows(feed_of(f"<v>{inner}</v>"), v="string") == [(text,)]


def test_beside_plain_titles_any_one_child_is_markup():
    text = feed_of("<v><gene>p53</gene></v>", "<v>plain</v>")
    assert rows(text, v="string") == [("p53",), ("plain",)]
    text = feed_of("<v><i>E. coli</i></v>", "<v>On <i>it</i></v>")
    assert inferred(text) == [{"v": "E. coli"}, {"v": "On it"}]


def test_space_that_the_file_asks_to_keep_is_kept():
    assert rows('<item xml:space="preserve"><v>\n  a\n</v></item>', v="string") == [("\n  a\n",)]


def test_xsi_type_is_a_field_where_it_tells_rows_apart():
    text = f'<all {XSI}><item xsi:type="Credit" n="5"/><item xsi:type="Debit" n="5"/></all>'
    assert rows(text, type="string", n="int") == [("Credit", 5), ("Debit", 5)]
    assert rows(text, kind=of("xsi:type")) == [("Credit",), ("Debit",)]
    assert inferred(text)[1] == {"type": "Debit", "n": "5"}
    assert items(text, schema_of(n="int")).found.unknown_fields == {"type"}


def test_xsi_type_changes_no_plain_value_or_array():
    text = feed_of('<v xsi:type="xsd:string">1.10</v><n xsi:type="xsd:int">5</n>')
    types = [str(field.type) for field in decided_struct(observed_struct(inferred(text))).fields]
    assert types == ["string", "bigint"]
    assert one('<v xsi:type="ArrayOfInt"><i>1</i><i>2</i></v>', v="array") == {"v": ["1", "2"]}
    assert one('<v xsi:type="INT" value="1"/>', v="int") == {"v": 1}


INVOICES = """<all shop="7"><head><day>2026-01-05</day><item id="0"/></head>
<invoice no="A"><lines><item id="1"/><item id="2"/></lines><total cur="EUR">3</total></invoice>
<invoice no="B"><total>0</total></invoice>
<invoice><lines><item id="x"/></lines><total>5</total></invoice>
<tag>a</tag><tag>b</tag></all>"""
AROUND = {
    "shop": of("$.shop", "int"),
    "day": of("$.head.day"),
    "no": of("$.invoice.no"),
    "total": of("$.invoice.total", "int"),
    "tags": of("$.tag", "array"),
}


@pytest.mark.parametrize("step", [20, 10_000])
def test_a_row_gets_the_values_before_and_after_it_of_its_own_invoice(step, monkeypatch):
    monkeypatch.setattr(events, "STEP_BYTES", step)
    assert rows(INVOICES, "lines/item", id="string", **AROUND) == [
        ("1", 7, "2026-01-05", "A", 3, ["a", "b"]),
        ("2", 7, "2026-01-05", "A", 3, ["a", "b"]),
        ("x", 7, "2026-01-05", None, 5, ["a", "b"]),
    ]


@pytest.mark.parametrize("with_text", [True, False])
def test_a_reject_keeps_the_values_around_it(with_text):
    options = {"format_": "xml", "row_tag": "lines/item"}
    got = read(INVOICES, schema_of(id="int", **AROUND), **options)
    assert got.rejected == [(4, "id")]
    again = read(INVOICES, schema_of(id="string", **AROUND), kept=got.kept(with_text), **options)
    assert tuple(again.rows[0].values()) == ("x", 7, "2026-01-05", None, 5, ["a", "b"])


def test_a_reject_does_not_load_without_a_value_that_was_not_kept():
    text = '<all shop="7"><item id="x"/></all>'
    again = items(text, schema_of(id="string", shop=of("$.shop")), kept=items(text).kept())
    assert again.rejects[0].cause.reason == "it was kept without $.shop; use `icefeed reload`"


def test_what_is_outside_the_rows_and_not_loaded_is_noted():
    got = read(INVOICES, schema_of(id="string", **AROUND), "xml", row_tag="lines/item")
    assert got.notes == [
        "values outside the rows, not loaded: '$.head.item.id', "
        "'$.invoice where it has no row'; a field's `from` may name such a path"
    ]
    both = schema_of(id="string", total=of("$.invoice.total"), cur=of("$.invoice.total.cur"))
    got = items(INVOICES, both, new_fields="reject")
    assert got.rows[1] == {"id": "1", "total": "3", "cur": "EUR"}
    assert "'$.shop', '$.head.day'" in items(INVOICES).notes[0]
    assert items(f'<all {XSI} xsi:schemaLocation="a b">\n{TWO}\n</all>').notes == []


def test_a_value_above_follows_the_rules_of_names_and_has_a_limit():
    text = '<c xmlns:a="urn:a" xmlns:b="urn:b"><a:t>A</a:t>%s<item/></c>'
    assert rows(text % "<t>own</t>", t=of("$.t"), a=of("$.a:t")) == [("own", "A")]
    assert "in several namespaces" in rows(text % "<b:t>B</b:t>", t=of("$.t"))[0]
    assert "is over 1 MB" in rows(text % f"<t>{'x' * 2**21}</t>", t=of("$.t"))[0]


RATES = '<e><Cube><Cube time="d1"><Cube rate="1"/><Cube rate="2"/></Cube></Cube></e>'


@pytest.mark.parametrize("path", ["Cube/Cube/Cube", "/e/cube/cube/cube"])
def test_a_path_picks_rows_inside_a_wrapper_of_their_own_name(path):
    assert rows(RATES, path, rate="int", day=of("$.Cube.Cube.time")) == [(1, "d1"), (2, "d1")]


def test_rows_of_two_namespaces_are_not_mixed():
    text = '<all xmlns:m="urn:m"><m:item id="1"/><item id="2"/><m:item id="3"/></all>'
    with pytest.raises(BrokenFile, match="'m:item' and ':item', in two namespaces"):
        rows(text, id="int")
    assert (rows(text, "m:item", id="int"), rows(text, ":item", id="int")) == ([(1,), (3,)], [(2,)])
    assert rows(text.replace('<m:item id="1"/>', ""), id="int") == [(2,)]
    assert rows('<all><item id="1"/></all>', "x:item", id="int") == [(1,)]


@pytest.mark.parametrize("step", range(90, 130, 3))
def test_documents_that_were_joined_load_each_with_its_own_values(step, monkeypatch):
    monkeypatch.setattr(events, "STEP_BYTES", step)
    document = '\ufeff<?xml version="1.0"?>\n<!DOCTYPE o SYSTEM "o.dtd">\n<o no="%s">%s</o>'
    inner = '<item id="x"><name><![CDATA[<?xml version="1.0"?>]]></name></item>'
    text = "\ufeff" + "".join(document % (number, inner) for number in range(4))
    got = rows(text, no=of("$.no", "int"), name="string")
    assert got == [(number, '<?xml version="1.0"?>') for number in range(4)]
    assert items(text).rejected == [(3, "id"), (5, "id"), (7, "id"), (9, "id")]
    assert items(text, schema_of(no=of("$.no"))).notes == []


def test_an_attribute_has_the_default_of_the_files_own_dtd():
    dtd = """<!DOCTYPE o [<!-- it's <!ATTLIST item n CDATA "no"> -->
    <!ATTLIST item id ID #REQUIRED cur (EUR|USD) "EUR" n CDATA #FIXED 'a &amp; ]>'>]>"""
    text = f'{dtd}<o><item id="1"/><item id="2" cur="USD"/></o><?xml version="1.0"?><item id="3"/>'
    assert rows(text, id="int", cur="string", n="string") == [
        (1, "EUR", "a & ]>"),
        (2, "USD", "a & ]>"),
        (3, None, None),
    ]


LATIN = '<?xml version="1.0" encoding="latin-1"?><item id="1"/>'


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (lambda: "<all>\n<item>x&nbsp;y</item></all>", r"Entity .'nbsp.' not defined, line 2"),
        (lambda: f'<all>{TWO}<?xml version="1.0"?><all/>', "cut off"),
        (lambda: f'<?xml version="1.0"?><all/>{LATIN}', "declares another encoding"),
        (lambda: f"{TWO}</file>{TWO}", "not well-formed"),
        (lambda: f"<item {' '.join(f'a{n}=~' for n in range(10_001))}/>", "10,000 attributes"),
        (lambda: f"<item {' '.join(f'a{n}=~' for n in range(150_000))}", "10,000 attributes"),
        (lambda: f'<all xmlns="{"u" * 3000}"/>', "a namespace is longer"),
        (lambda: f"<all {' '.join(f'xmlns:a{n}=~' for n in range(6000))}/>", "KB of namespaces"),
        (lambda: "<a>" * 300 + "</a>" * 300, "over 250 levels"),
    ],
    ids=range(9),
)
def test_a_file_that_is_broken_or_past_a_limit_says_why(data, message):
    with pytest.raises(BrokenFile, match=message):
        items(data().replace("~", '"u"'))


@pytest.mark.parametrize(
    ("text", "row_tag"),
    [
        (RATES, "Cube/Cube/Cube"),
        ('<a><head><i n="0"/></head><body><i n="1"/><i n="2"/></body></a>', "body/i"),
        ("<invoice><no>1</no><line><n>1</n></line></invoice>", "invoice"),
        ("<all><order><id>1</id></order></all>", "order"),
        ("<order><id>1</id></order><order><id>2</id></order>", "order"),
    ],
)
def test_the_proposed_row_tag_picks_only_the_rows(text, row_tag):
    assert likely_row_tag(next(members(io.BytesIO(text.encode()), FormatOptions("xml")))) == row_tag


def declaring(encoding, *names):
    declaration = f'<?xml version="1.0" encoding="{encoding}"?>' if encoding else ""
    return declaration + "".join(f'<item name="{name}"/>\n' for name in names)


@pytest.mark.parametrize(
    ("declared", "written", "configured"),
    [
        ("UTF-8", "utf-8", "cp1252"),
        ("ISO-8859-2", "iso-8859-2", "cp1252"),
        ("ISO-8859-2", "iso-8859-2", "utf-8"),
        ("ISO-8859-2", "utf-8", "utf-8"),
        ("UTF-8", "cp1250", "cp1250"),
        (None, "cp1250", "cp1250"),
        ("ANSI-EE", "cp1250", "cp1250"),
        ("UTF-16BE", "utf-16-be", None),
        ("UTF-16", "utf-16-le", "cp1252"),
        ("UTF-32", "utf-32-be", None),
    ],
)
def test_the_configured_encoding_serves_only_where_the_file_cannot(declared, written, configured):
    data = declaring(declared, "a", "Łódź").encode(written)
    assert items(data, encoding=configured).column("name") == ["a", "Łódź"]


@pytest.mark.parametrize("written", ["utf-8", "cp1252"])
def test_a_late_letter_shows_whether_a_file_is_the_utf_8_that_it_declares(written):
    names = ["a" * 1024**2] * 10 + ["Zoë"]
    data = declaring("UTF-8", *names).encode(written)
    assert items(data, encoding="cp1252").column("name")[-1] == "Zoë"


def test_a_configured_encoding_hides_no_mix_of_encodings():
    stray = declaring("UTF-8", "Zoë", "Köln", "~").encode().replace(b"~", b"\xeb")
    with pytest.raises(BrokenFile, match="not well-formed"):
        items(stray, encoding="cp1252")
    joined = declaring(None, "Zoë").encode("cp1252") + declaring("UTF-8", "Zoë").encode()
    with pytest.raises(BrokenFile, match="declares another encoding"):
        items(joined, encoding="cp1252")


@pytest.mark.parametrize("inner", ["10<sup>3</sup>", "12<frac>50</frac>", "1<x/>2"])
def test_digits_around_an_element_are_no_number(inner):
    assert one(f"<v>{inner}</v>", v="int") == "v"
    assert one(f'<v unit="kg">{inner}</v>', v=STRUCT) == "v.value"
    assert one("<v>5<br/></v>", v="int") == {"v": 5}


def test_digits_around_an_element_are_inferred_as_text(feed):
    feed.set("source { schema = infer, file { format = xml, xml.row_tag = r } }")
    feed.write("a.xml", '<d><r id="1"><t>10<sup>3</sup></t></r><r id="2"><t>5</t></r></d>')
    feed.run()
    assert feed.by_id("t") == {1: "103", 2: "5"}
