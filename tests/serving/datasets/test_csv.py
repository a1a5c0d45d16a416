import json

import pytest
from msgspec import Raw

from serving.datasets.rows import Row
from tests.serving.datasets.sets import pairs, read, refusal

CLEAN = 'Size,n,land,zip,ok,note,expected\n1.5,3,NA,007,true,"é\n""b""",2.25\n2,,DE,10115,false,,-1\n'
ROWS = [
    ({"Size": 1.5, "n": 3, "land": "NA", "zip": "007", "ok": True, "note": 'é\n"b"'}, 2.25),
    ({"Size": 2.0, "n": None, "land": "DE", "zip": "10115", "ok": False, "note": ""}, -1.0),
]
SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")
SAVED = {
    "clean": CLEAN,
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16 with tabs": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "decimal commas": SEMICOLONS,
    "semicolons with points": CLEAN.replace(",", ";"),
    "quoted decimal commas": CLEAN.replace("1.5", '"1,5"').replace("2.25", '"2,25"'),
    "sep line": "sep=;\n" + SEMICOLONS,
    "title": "Expected;;;\nFlats, as sold\n\n" + SEMICOLONS,
    "empty rows": ",,,\n" + CLEAN.replace("2.25\n", "2.25\n\n,,,,,,\n") + " \n",
    "trailing columns": CLEAN.replace("expected", "expected,,").replace("-1", "-1,,"),
    "header case and spaces": CLEAN.replace("expected", " Expected ").replace("Size", "Size "),
    "spaces after commas": CLEAN.replace(",", ", "),
    "capital booleans": CLEAN.replace("true", "TRUE").replace("false", "FALSE"),
    "row index": "," + CLEAN.replace("\n1.5", "\n0,1.5").replace("\n2,", "\n1,2,"),
    "repeated header": CLEAN.replace("2.25\n", "2.25\n\ufeff" + CLEAN.splitlines(keepends=True)[0]),
    "other numerals": CLEAN.replace("1.5", "\uff11\uff0e\uff15").replace("-1", "\N{MINUS SIGN}1"),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_table_gives_the_same_records_however_it_was_saved(form):
    assert json.dumps(pairs(read(SAVED[form]))) == json.dumps(ROWS)  # As JSON, 1 is neither 1.0 nor true.


def test_a_row_is_named_for_the_line_it_starts_on():
    assert [row.name for row in read("Title\n" + CLEAN)] == ["line 3", "line 5"]


def test_text_that_looks_like_a_header_is_a_row():
    assert pairs(read("input;expected\nbad, expected, dull;no\n")) == [("bad, expected, dull", "no")]


def column(name, cells, delimiter=","):
    other = "input" if name == "expected" else "expected"
    quoted = ('"' + cell.replace('"', '""') + '"' for cell in cells)
    return f"{name}{delimiter}{other}\n" + "".join(f"{cell}{delimiter}x\n" for cell in quoted)


@pytest.mark.parametrize(
    ("cells", "inputs"),
    [
        (["[1, 2]", '{"a": 1}'], [[1, 2], {"a": 1}]),
        (["[1, 2]", "hello"], ["[1, 2]", "hello"]),
        (["[laughs]", "[sighs]"], ["[laughs]", "[sighs]"]),
        (["1", "-2"], [1, -2]),
        (["1", "NA"], ["1", "NA"]),
        (["true", "false"], ["true", "false"]),
    ],
)
def test_an_input_column_is_text_unless_all_json_or_all_numbers(cells, inputs):
    assert [item for item, _ in pairs(read(column("input", cells)))] == inputs


@pytest.mark.parametrize(
    ("cells", "delimiter", "values"),
    [
        (["1", "+2", "0"], ",", [1, 2, 0]),
        (["1", ".5", "1E-3"], ",", [1.0, 0.5, 0.001]),
        (["1.234"], ",", [1.234]),
        (["1,234"], ";", [1.234]),
        (["1.234", "0.5"], ";", [1.234, 0.5]),
        (["1,234", "1,5E+3"], "\t", [1.234, 1500.0]),
        (["1", "two"], ",", ["1", "two"]),
        (["1", "02"], ",", ["1", "02"]),
        (["1", "1e999"], ",", ["1", "1e999"]),
        (["1", "1_000"], ",", ["1", "1_000"]),
        (["1", "9" * 20], ",", ["1", "9" * 20]),
        (["NA", "None"], ",", ["NA", "None"]),
        (["TRUE", "maybe"], ",", ["TRUE", "maybe"]),
        (['["a"]', "[]"], ",", [["a"], []]),
    ],
)
def test_a_column_has_one_type(cells, delimiter, values):
    rows = read(column("expected", cells, delimiter))
    assert json.dumps([row.expected for row in rows]) == json.dumps(values)


def test_another_column_can_show_the_decimal_mark():
    assert pairs(read("x;expected\n0.5;1.234\n")) == [({"x": 0.5}, 1.234)]


@pytest.mark.parametrize(
    ("cells", "delimiter", "cause"),
    [
        (["1", "1,234"], ",", "decimals or thousands"),
        (["1", "1.234"], ";", "decimals or thousands"),
        (["0,5", "1.234"], ";", "decimals or thousands"),
        (["1", "1,234.5"], ",", "a formatted number"),
        (["1", "1\xa0234,5"], ";", "a formatted number"),
        (["1", "12%"], ",", "a formatted number"),
        (["1", "NA"], ",", "leave a missing number's cell empty"),
        (["1", "#DIV/0!"], ",", "leave a missing number's cell empty"),
        (["[1]", "[1,]"], ",", "not valid JSON"),
    ],
)
def test_an_ambiguous_column_is_refused_with_the_cell(cells, delimiter, cause):
    message = refusal(column("price", cells, delimiter))
    assert message.startswith(f'line 3 has {cells[1]!r} in the column "price"')
    assert cause in message


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("input,expected\na,b\nc,\n", 'line 3 has nothing in the column "expected"'),
        ("input,expected\n,b\n", 'line 2 has nothing in the column "input"'),
        ("input,expected,,\nwell, yes,good,\n", "line 2 has 3 cells, but the header on line 1 has 2"),
        ("a,,expected\n1,2,3\n", "line 2 has a value in column 2"),
        ('input,expected\n"a,b\nc,d\n', "line 2 is not valid CSV"),
        ('x,expected\n0.5,1\n"0,5",1\n', "one decimal mark throughout"),
        ("text,label\na,b\n", "starts 'text,label'"),
        ("a,a,expected\n1,2,3\n", 'the column "a" twice'),
        ("a,expected,Expected\n1,2,3\n", 'the column "Expected" twice'),
        ("input,file,expected\n1,2,3\n", 'both "input" and "file"'),
        ("input,expected,parameters\na,b,3\n", '"parameters" on line 2 has the wrong form'),
        (f"input,expected\n{'[' * 10}{']' * 10},b\n", "line 2 is nested deeper than max_json_depth (10)"),
    ],
)
def test_a_broken_table_is_refused_with_the_cause(content, cause):
    assert cause in refusal(content)


def test_beside_input_only_parameters_and_name_are_read():
    rows = read('id,Input,expected,parameters,name\n1,a,b,"{""top_k"": 1}",first\n2,c,d\n')
    assert rows == [Row(Raw(b'"a"'), "b", Raw(b'{"top_k":1}'), "first"), Row(Raw(b'"c"'), "d", name="line 3")]


def test_a_record_may_have_a_column_called_name():
    assert read("name,expected\nAda,1\n") == [Row(Raw(b'{"name":"Ada"}'), 1, name="line 2")]


def test_a_cell_may_be_as_long_as_a_row():
    assert pairs(read(f"input,expected\n{'a' * 200_000},b\n")) == [("a" * 200_000, "b")]
