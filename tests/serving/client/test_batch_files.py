"""How a batch reads its input, writes its output and resumes, without a server."""

import csv
import io
import json

import pytest

from serving.client.batch.formats import Csv, JsonLines, format_of
from serving.client.batch.inputs import open_input
from serving.client.batch.layout import Wanted
from serving.client.batch.output_file import Run, open_output
from serving.client.batch.rows import Row
from serving.client.batch.sending import next_count
from tests.servers import refused


def inputs(shape=("batch",), **dtypes):
    return [
        {"name": name, "dtype": dtype, "shape": shape, "required": True} for name, dtype in dtypes.items()
    ]


TABLE = inputs(zip="string", size="float64")
NAMELESS = inputs(["batch", 2], input="float64")


@pytest.fixture
def read(tmp_path):
    def rows(content, name="in.csv", columns=None, is_handler=False, input_column=None, keep=()):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        with open_input(tmp_path / name, Wanted(columns or [], is_handler, input_column, keep)) as found:
            return [
                (row.kept, row.error["message"] if row.error else row.file or row.input) for row in found.rows
            ]

    return rows


@pytest.mark.parametrize(
    "content",
    [
        "id,zip,size\n01,007,1.5\n02,NA,-2\n03,10115,\n",
        "\ufeffHomes;;\r\n;;\r\nid;zip;size\r\n01;007;1,5\r\n;;\r\n02;NA;-2\r\n03;10115;\r\n",
        'size\tid\tzip\n1.5\t01\t"007"\n-2\t02\tNA\n\t03\t10115\n'.encode("utf-16"),
    ],
)
def test_a_table_models_types_decide_and_other_columns_are_kept(read, content):
    assert read(content, columns=TABLE) == [
        ({"id": "01"}, {"zip": "007", "size": 1.5}),
        ({"id": "02"}, {"zip": "NA", "size": -2}),
        ({"id": "03"}, {"zip": "10115", "size": None}),
    ]


def test_an_empty_cell_is_missing_to_a_table_model_as_in_a_csv_body(read):
    assert read("zip,size\n,1\n", columns=TABLE) == [({}, {"zip": None, "size": 1})]


def test_a_model_without_column_names_gets_them_by_position(read):
    assert read(",b,id,a\n0,1.5,x,2\n", columns=NAMELESS) == [({"": "0", "id": "x"}, [1.5, 2])]


def test_a_column_without_a_type_is_numbers_only_if_all_its_cells_are(read):
    rows = read("a,b\n1,2\n007,3.5\n", columns=inputs(a="json", b="json"))
    assert [row for _, row in rows] == [{"a": "1", "b": 2.0}, {"a": "007", "b": 3.5}]


@pytest.mark.parametrize(
    ("content", "options", "sent"),
    [
        ("word\nfile\ninput\n", {}, [{"word": "file"}, {"word": "input"}]),
        ("word\nfile\n", {"input_column": "word"}, ["file"]),
        ("Words\nword\nfile\n", {"input_column": "word"}, ["file"]),
        ("text\na; b\nc; d\n", {}, [{"text": "a; b"}, {"text": "c; d"}]),
    ],
)
def test_a_value_in_a_lone_column_is_not_taken_for_its_header(read, content, options, sent):
    assert [row for _, row in read(content, **options)] == sent


def test_a_csv_says_when_its_columns_go_to_a_model_that_does_not_name_them(tmp_path):
    (tmp_path / "in.csv").write_text("id,review,stars\n1,Good,5\n")
    with open_input(tmp_path / "in.csv", Wanted([], False, None, [])) as found:
        assert found.notes == ["Each input is a record of review, stars; --input-column sends one column"]


def test_a_bad_csv_row_or_cell_fails_alone(read):
    rows = [row for _, row in read('zip,size\n1,2,3\n1\n1,big\n1,"1,234"\n1,5%\n1,1.234\n', columns=TABLE)]
    assert rows[0].startswith("line 2 has 3 cells, but the header on line 1 has 2")
    assert rows[1].startswith("line 3 has 1 cells")
    assert rows[2] == {"zip": "1", "size": "big"}  # For the model to refuse.
    assert rows[3].startswith("line 5: '1,234' in the column \"size\" is not a plain number")
    assert rows[4].startswith("line 6: '5%'")
    assert rows[5] == {"zip": "1", "size": 1.234}
    (_, good), (_, broken), (_, empty) = read('input,id\n"[1, 2]",a\n"[1,,]",b\n,c\n')
    assert (good, "not valid UTF-8 JSON" in broken, empty) == (
        [1, 2],
        True,
        'line 4: the column "input" is empty',
    )


@pytest.mark.parametrize(
    ("record", "options", "kept", "sent"),
    [
        ({"id": "a", "input": "x", "expected": "y"}, {}, ["id", "expected"], "x"),
        ({"id": "a", "review": "x"}, {"input_column": "review"}, ["id"], "x"),
        ({"id": "a", "Input": "x"}, {"keep": ["Input"]}, ["id", "Input"], "x"),
        ({"ID": "a", "question": "x", "context": "y"}, {}, ["ID"], {"question": "x", "context": "y"}),
        (
            {"id": "a", "b": "x", "expected": "y"},
            {"is_handler": True},
            ["id", "expected"],
            {"id": "a", "b": "x"},
        ),
        ({"id": "a", "b": "x"}, {"is_handler": True, "keep": ["id"]}, ["id"], {"b": "x"}),
        (
            {"file": "a", "zip": "x"},
            {"columns": inputs(zip="string"), "keep": ["zip"]},
            ["file", "zip"],
            {"zip": "x"},
        ),
        (
            {"input": "a", "b": "x"},
            {"columns": inputs(input="string", b="string")},
            [],
            {"input": "a", "b": "x"},
        ),
        ({"a b": "1", "c": "x"}, {"columns": inputs(a_b="string")}, ["c"], {"a b": "1"}),
        ({"input": "1"}, {"columns": inputs(input="string")}, [], "1"),
        ({"kind": "file", "b": "input"}, {}, [], {"kind": "file", "b": "input"}),
    ],
)
def test_which_columns_are_sent_and_which_are_kept(read, record, options, kept, sent):
    expected = [({name: record[name] for name in kept}, sent)]
    assert read(json.dumps(record), "in.jsonl", **options) == expected
    assert read(f"{','.join(record)}\n{','.join(record.values())}\n", **options) == expected


def test_json_lines_may_hold_any_value_and_name_files(read, tmp_path):
    content = b'\xef\xbb\xbf"a"\r\n\r\n[1]\nnull\n{"file": "b\\\\c.png"}\n'
    content += b'"caf\xe9"\n{"input": 1, "parameters": 2}\n1e999'
    rows = [row for _, row in read(content, "in.jsonl")]
    assert rows[:4] == ["a", [1], None, tmp_path / "b/c.png"]
    assert rows[4].startswith("line 6: it is not UTF-8")
    assert rows[5] == 'line 7: "parameters" must be a JSON object'
    assert rows[6].startswith("line 8: ")


@pytest.mark.parametrize(
    ("name", "content", "options", "cause"),
    [
        ("in.csv", "", {}, "no rows"),
        ("in.csv", "a,b\n", {}, "no rows"),
        ("in.csv", "a,a\n1,2\n", {}, '"a" twice'),
        ("in.csv", 'a,b\n1,2\n"3,4\n5,6\n', {}, "line 3 is not valid CSV"),
        ("in.csv", b"a,b\n1,caf\xe9\n", {}, "line 2 is not UTF-8"),
        ("in.csv", "a,b\n1,2\n", {"keep": ["c"]}, "no column 'c'; the columns are 'a', 'b'"),
        ("in.csv", "zip,Size\n1,2\n", {"columns": TABLE}, 'no column "size"'),
        ("in.csv", "a,b,c\n1,2,3\n", {"columns": NAMELESS}, "3 columns to send, but the model takes 2"),
        ("in.csv", "1.5,2\n3,4\n", {"columns": NAMELESS}, "only numbers"),
        ("in.jsonl", '{"a": 1}', {"keep": ["c"]}, "no row has the key 'c'"),
        ("in.json", '[{"a": 1}]', {}, "JSON array"),
        ("in.jsonl", '[\n {"a": 1}\n]', {}, "JSON array"),
        ("in.xlsx", b"PK\x03\x04", {}, "workbook"),
    ],
)
def test_a_fault_of_the_whole_file_is_refused(read, name, content, options, cause):
    with refused("invalid_input", name, cause):
        read(content, name, **options)


def as_csv(rows, kept=()):
    format = Csv(kept)
    return list(
        csv.DictReader(io.StringIO((format.header + format.encode(rows, 1)).decode("utf-8-sig"), newline=""))
    )


@pytest.mark.parametrize(
    ("output", "cells"),
    [
        ([{"label": "cat", "score": 0.25}, {"label": "dog", "score": 0.75}], ["cat", "0.25"]),
        ([], ["[]", ""]),
        ({"text": "a", "toxic": False}, ['{"text":"a","toxic":false}', ""]),
        (-1.5, ["-1.5", ""]),
        (False, ["false", ""]),
        ('a, "b"\nc', ['a, "b"\nc', ""]),
        ({"text": "Hello", "finish_reason": "stop"}, ["Hello", ""]),
        ({"answer": "Oslo", "score": 0.5, "start": 1, "end": 5}, ["Oslo", "0.5"]),
        ({"text": "a", "words": [1]}, ['{"text":"a","words":[1]}', ""]),
        ([{"label": "cat", "score": 1, "box": 2}], ['[{"label":"cat","score":1,"box":2}]', ""]),
    ],
)
def test_common_answers_are_plain_csv_columns(output, cells):
    [row] = as_csv([Row(output=output)])
    assert [row["output"], row["score"]] == cells


@pytest.mark.parametrize(
    "text", ["=1+1", "+1+1", "-1+1", "@SUM(A1)", "\t=1", "\r=1", " =1", "\uff1d1", "-A1"]
)
def test_text_is_never_a_formula_in_csv(text):
    rows = [Row({text: text}, output=text, model=text), Row(error={"code": "model_error", "message": text})]
    answered, failed = as_csv(rows, [text])
    assert [answered[f"'{text}"], answered["output"], answered["model"], failed["error"]] == [f"'{text}"] * 4


@pytest.mark.parametrize("text", ["-5", "-1.5", "-1,5", "-1e-07", "007", "a=b"])
def test_negative_numbers_and_plain_text_are_unchanged_in_csv(text):
    assert as_csv([Row({"a": text})], ["a"])[0]["a"] == text


def test_csv_is_marked_as_utf8_and_its_text_is_quoted():
    format = Csv(["é"])
    content = format.header + format.encode([Row({"é": "a;=1+1"}, output=-1.5, model="m:1")], 1)
    assert content.decode().splitlines() == [
        '\ufeff"row","é","output","score","error","model"',
        '1,"a;=1+1",-1.5,"","","m:1"',
    ]


def test_a_kept_column_never_takes_the_place_of_the_outputs_own():
    kept = {"model": "Golf", "input_model": "x", "": "0"}
    row = Row(kept, output=1, model="m:1")
    expected = {"input_input_model": "Golf", "input_model": "x", "index": "0", "model": "m:1"}
    assert expected.items() <= as_csv([row], list(kept))[0].items()
    assert expected.items() <= json.loads(JsonLines(list(kept)).encode([row], 1)).items()


RUN = Run("b", "digest", {"k": 1}, [])
ROWS = [Row({"id": f'a\n{number},"b"'}, output=number) for number in range(3)]


def finish(path, run=RUN, upto=3, overwrite=False):
    with open_output(path, format_of(path)(["id"]), run, overwrite=overwrite) as output:
        if rest := ROWS[output.written.rows : upto]:
            output.write(rest)


@pytest.mark.slow
@pytest.mark.parametrize("saved_rows", [0, 1])
@pytest.mark.parametrize("name", ["out.csv", "out.jsonl"])
def test_a_run_that_was_cut_off_at_any_byte_resumes(tmp_path, name, saved_rows):
    path, checkpoint = tmp_path / name, tmp_path / f".{name}.batch"
    finish(path, upto=saved_rows)
    saved, size = checkpoint.read_bytes(), path.stat().st_size
    finish(path)
    whole = path.read_bytes()
    for cut in range(size, len(whole) + 1):
        checkpoint.write_bytes(saved)
        path.write_bytes(whole[:cut])
        finish(path)
        assert path.read_bytes() == whole


@pytest.mark.parametrize(
    ("run", "edit", "cause"),
    [
        (Run("c", "digest", {"k": 1}, []), bytes, 'another backend, "b"'),
        (Run("b", "other", {"k": 1}, []), bytes, "another input"),
        (Run("b", "digest", {}, []), bytes, 'other parameters, {"k":1}'),
        (Run("b", "digest", {"k": True}, []), bytes, "other parameters"),
        (Run("b", "digest", {"k": 1}, ["id"]), bytes, "another choice of columns"),
        (RUN, lambda content: content.replace(b"a", b"x"), "has been changed"),
        (RUN, lambda content: content[:-1], "has been changed"),
        (RUN, lambda content: content + b"my notes\n", "has been changed"),
    ],
)
def test_another_runs_output_is_left_alone(tmp_path, run, edit, cause):
    path = tmp_path / "out.csv"
    finish(path, upto=1)
    path.write_bytes(content := edit(path.read_bytes()))
    with refused("invalid_input", cause, "--overwrite"):
        finish(path, run)
    assert path.read_bytes() == content


def test_an_existing_file_is_replaced_only_on_request(tmp_path):
    path = tmp_path / "out.jsonl"
    path.write_text("mine")
    with refused("invalid_input", "exists", "--overwrite"):
        finish(path)
    assert path.read_text() == "mine"
    finish(path, overwrite=True)
    assert [json.loads(line)["output"] for line in path.read_text().splitlines()] == [0, 1, 2]


def test_requests_are_sized_by_time_and_by_bytes():
    assert [next_count(count, 0.01, 100) for count in (1, 400)] == [2, 500]
    assert [next_count(count, 40, 100) for count in (1, 100)] == [1, 25]
    assert next_count(100, 0.01, 20 << 20) == 10


@pytest.mark.parametrize("name", ["IN__0", "x"])
def test_an_input_is_found_under_its_alias_too(read, name):
    columns = [spec | {"alias": "x"} for spec in inputs(IN__0="float32")]
    assert read(f"note,{name}\nfirst,1.5\n", columns=columns) == [({"note": "first"}, {name: 1.5})]
