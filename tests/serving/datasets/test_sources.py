import pytest

from serving.datasets.sources import rows_of
from serving.errors import ModelbayError
from tests.serving.datasets.sets import pairs


@pytest.fixture
def write(tmp_path):
    def write_files(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_bytes(content)
        return tmp_path

    return write_files


def test_a_folder_gives_a_row_for_each_file_in_order(write):
    files = {
        "dog/1.JPG": b"\xff\xd8",
        "cat/2.TXT": "é\r\nb\r\n".encode("utf-16"),
        "cat/1.json": '{\r\n  "x": [1]\r\n}'.encode("utf-8-sig"),
    }
    rows = list(rows_of(write(files)))
    assert pairs(rows) == [({"x": [1]}, "cat"), ("é\nb", "cat"), ({"b64": "/9g="}, "dog")]
    assert [row.name for row in rows] == ["cat/1.json", "cat/2.TXT", "dog/1.JPG"]


def test_junk_hidden_files_and_files_beside_the_labels_are_skipped(write):
    skipped = ["README.md", ".git/HEAD", "__MACOSX/7/a.txt", "7/._a.txt", "7/Thumbs.db", "7/a.txt~"]
    folder = write(dict.fromkeys([*skipped, "7/a.txt"], b"text"))
    assert pairs(rows_of(folder)) == [("text", "7")]


def test_a_label_from_macos_has_its_accents_joined(write):
    assert pairs(rows_of(write({"cafe\u0301/a.txt": b"a"}))) == [("a", "caf\xe9")]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({}, "has no files"),
        ({"cat/.DS_Store": b""}, "has no files"),
        ({"1.jpg": b"a"}, "files only at its top level"),
        ({"test/cat/1.jpg": b"a"}, "cat is a folder inside a label's folder"),
        ({"cat/1.json": b"{"}, "1.json: it is not valid UTF-8 JSON"),
        ({"cat/1.txt": b"caf\xe9"}, "1.txt: it is not UTF-8 text"),
    ],
)
def test_a_folder_that_is_no_set_is_refused_with_the_cause(write, files, cause):
    with pytest.raises(ModelbayError, match=cause):
        list(rows_of(write(files)))


def test_a_set_names_files_relative_to_itself(write):
    folder = write({"set/rows.csv": b"File,expected\ntexts\\a.txt,1\n", "set/texts/a.txt": b"hello\n"})
    assert pairs(rows_of(folder / "set/rows.csv")) == [("hello", 1)]


def test_a_missing_input_file_is_reported_with_the_set_and_the_line(write):
    folder = write({"rows.csv": b"file,expected\ngone.png,1\n"})
    with pytest.raises(ModelbayError, match=r"rows\.csv: line 2: there is no file .*gone\.png"):
        list(rows_of(folder / "rows.csv"))


def test_a_missing_set_is_reported(tmp_path):
    with pytest.raises(ModelbayError, match=r"cannot read .*gone\.csv: No such file"):
        list(rows_of(tmp_path / "gone.csv"))
