import pytest
from msgspec import Raw

from serving.datasets.rows import Row
from tests.serving.datasets.sets import pairs, read, refusal

CLEAN = (
    '{"input": "café\u2028", "expected": false}\n'
    '{"input": {"x": [1.50, 2]}, "expected": "", "parameters": {"top_k": 1}, "name": "mine"}\n'
)
GOOD = '{"input": 1, "expected": 2}\n'


def test_a_row_keeps_its_input_parameters_and_name():
    assert read(CLEAN) == [
        Row(Raw('"café\u2028"'.encode()), False, name="line 1"),
        Row(Raw(b'{"x":[1.50,2]}'), "", Raw(b'{"top_k":1}'), "mine"),
    ]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        ("\ufeff" + CLEAN).encode("utf-16-be"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\n \n\n"),
        CLEAN.replace("\n", "\n\ufeff"),
        CLEAN.removesuffix("\n"),
    ],
)
def test_encodings_and_line_breaks_do_not_change_the_rows(content):
    assert read(content) == read(CLEAN)


def test_blank_lines_count_towards_a_rows_name():
    assert [row.name for row in read("\n" * 5000 + GOOD + "\n" + GOOD)] == ["line 5001", "line 5003"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (
            '{"input": 1, "label": 2}',
            "unknown field `label`; each line is one whole JSON object, with the keys",
        ),
        ('{"input": 1}', 'no "expected"'),
        ('{"input": 1, "expected": null}', 'no "expected"'),
        ('{"expected": 1}', 'no "input"'),
        ('{"input": [NaN], "expected": 1}', "JSON has no NaN"),
        ('{"input": 1, "expected": Infinity}', "JSON has no NaN or Infinity"),
        ('{"input": 1, "expected": 1, "parameters": [1]}', "$.parameters"),
        ('{"input": 1, "file": "a", "expected": 1}', 'both "input" and "file"'),
        ('{"input": [[[[[[[[[[1]]]]]]]]]], "expected": 1}', "deeper than max_json_depth (10)"),
        ('{\n"input": 1, "expected": 1}', "each line is one whole JSON object"),
        ("[1, 2]", "Expected `object`"),
    ],
)
def test_a_bad_line_is_refused_by_number_and_cause(line, cause):
    message = refusal(GOOD + line)
    assert message.startswith("line 2 ")
    assert cause in message


def test_a_named_file_is_read_from_the_folder(tmp_path):
    (tmp_path / "a.png").write_bytes(b"\x89PNG")
    assert pairs(read('{"file": "a.png", "expected": 1}', folder=tmp_path)) == [({"b64": "iVBORw=="}, 1)]
