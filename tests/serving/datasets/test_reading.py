import gzip
import io
import tempfile
import tracemalloc

import pytest

from serving.datasets import rows
from serving.datasets.reading import read_rows
from serving.errors import ModelbayError
from tests.serving.datasets.sets import read, refusal

FORMATS = {"jsonl": ("", '{{"input": "{}", "expected": 1}}\n'), "csv": ("input,expected\n", "{},1\n")}


@pytest.fixture(params=FORMATS)
def set_of(request):
    header, line = FORMATS[request.param]
    return lambda inputs: (header + "".join(map(line.format, inputs))).encode()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "no rows"),
        ("\ufeff\r\n \n", "no rows"),
        ("input,expected\n,\n", "no rows"),
        ('[\n  {"input": 1, "expected": 2}\n]', "a JSON array"),
        (b"PK\x03\x04\x14\x00", ".xlsx"),
        (gzip.compress(b"input,expected\na,b\n", mtime=0), "gzip"),
        (
            "input,expected\na,b\ncafé,c\n".encode("cp1252"),
            "line 3 is not UTF-8 text; save the file as UTF-8",
        ),
        ("input,expected\na,b\n".encode("utf-16-le"), "UTF-16 without a byte order mark"),
        ("input,expected\na,b\n".encode("utf-16")[:-1], "cut short"),
    ],
)
def test_a_file_that_is_no_set_is_refused_with_the_cause(content, cause):
    assert cause in refusal(content)


@pytest.mark.parametrize("content", ['{"file": "a.txt", "expected": 1}', "file,expected\na.txt,1\n"])
def test_a_named_file_is_not_opened_without_a_folder(content, tmp_path, monkeypatch):
    (tmp_path / "a.txt").write_text("private")
    monkeypatch.chdir(tmp_path)
    assert "`modelbay evaluation" in refusal(content)


def test_an_overlong_row_is_refused_before_its_end(set_of):
    file = io.BytesIO(set_of(["a" * 1_000_000]))
    with pytest.raises(ModelbayError, match="over the limit of 100 bytes") as raised:
        list(read_rows(file, max_row_bytes=100, max_depth=10))
    assert raised.value.code == "too_large"
    assert file.tell() < 50_000


def test_an_unclosed_quote_is_stopped_by_the_row_limit():
    assert "starts on line 2" in refusal('input,expected\n"' + "a,b\n" * 99, "too_large", max_row_bytes=100)


def test_the_row_limit_counts_a_named_file_as_it_is_sent(tmp_path):
    (tmp_path / "a.png").write_bytes(bytes(90))
    assert "line 2" in refusal("file,expected\na.png,1\n", "too_large", max_row_bytes=100, folder=tmp_path)


def test_too_many_rows_are_refused(set_of, monkeypatch):
    monkeypatch.setattr(rows, "MAX_ROWS", 3)
    assert len(read(set_of("abc"))) == 3
    assert "more than 3 rows" in refusal(set_of("abcd"), "too_large")


def test_a_set_is_not_held_in_memory(set_of):
    file = io.BytesIO(set_of(["a" * 2000] * 1000))
    tracemalloc.start()
    try:
        count = sum(1 for _ in read_rows(file, max_row_bytes=1 << 20, max_depth=10))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert count == 1000
    assert peak < 500_000


def test_a_file_just_written_is_read_from_its_start_and_left_open(set_of):
    with tempfile.SpooledTemporaryFile() as file:
        file.write(set_of("ab"))
        assert bytes(next(read_rows(file, max_row_bytes=100, max_depth=10)).input) == b'"a"'
        assert not file.closed
