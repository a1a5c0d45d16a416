import io

import pytest

from backends.csv_files.errors import UnreadableFile
from backends.csv_files.table import body_rows, guess_header
from backends.csv_files.text import decoded


def read(content):
    with decoded(io.BytesIO(content.encode())) as text:
        header = guess_header(text, 1000)
        return header and [header.names, *(cells for _, cells in body_rows(text, header, 1000))]


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        ("a,b\n1,2\n", [["a", "b"], ["1", "2"]]),
        ("a;b\r\n1,5;2,5\r\n;\r\n3,5;\r\n", [["a", "b"], ["1,5", "2,5"], ["3,5", ""]]),
        ("Sales, Q3\n\na;b;c\n1;2;3\n4;5;6\n", [["a", "b", "c"], ["1", "2", "3"], ["4", "5", "6"]]),
        ("Sales\na\tb\n1\t2\n", [["a", "b"], ["1", "2"]]),
        ('text\n"one, two"\nthree\n', [["text"], ["one, two"], ["three"]]),
        ("a,b\n1,2\na,b\n3,4\n", [["a", "b"], ["1", "2"], ["3", "4"]]),
        ("word\nthe\nword\n", [["word"], ["the"], ["word"]]),
        ("\n\n", None),
    ],
)
def test_the_header_is_found_without_knowing_a_name(content, rows):
    assert read(content) == rows


def test_rows_wider_than_the_header_do_not_turn_it_into_a_title():
    with pytest.raises(UnreadableFile, match="line 2 has 3 cells, but the header on line 1 has 2"):
        read("a,b\n1,2,3\n4,5,6\n")
