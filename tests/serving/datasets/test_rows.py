from msgspec import Raw

from serving.datasets.rows import Row, decode_row, encode_row
from tests.serving.datasets.sets import pairs, read


def test_a_stored_row_reads_back_the_same():
    row = Row(Raw(b'{"x":[1.50,"a\\nb"]}'), {"label": "é\n"}, Raw(b'{"top_k":1}'), "cat/1.jpg")
    assert decode_row(encode_row(row)) == row
    assert read(encode_row(row)) == [row]


def test_a_row_with_indented_json_is_stored_on_one_line():
    line = encode_row(Row(Raw(b'{\r\n"x":\n"a\\nb"}'), 0))
    assert line == b'{"input":{"x":"a\\nb"},"expected":0}\n'
    assert pairs([decode_row(line)]) == [({"x": "a\nb"}, 0)]
