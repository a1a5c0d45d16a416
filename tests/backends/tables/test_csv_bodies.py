import io
import zipfile

import pytest
from PIL import Image

from backends.errors import InputError
from backends.tables.columns import Column
from backends.tables.csv_bodies import read_csv, schema_of_csv
from backends.tables.schema import Schema

SCHEMA = Schema([Column("a"), Column("b")])


def binary_file(kind):
    file = io.BytesIO()
    if kind == "ZIP":  # As an Excel workbook is.
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr("sheet.xml", "a,b\n1,2\n")
    else:
        Image.linear_gradient("L").convert("RGB").save(file, kind)
    return file.getvalue()


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "GIF", "WEBP", "BMP", "TIFF", "ZIP"])
def test_a_binary_file_is_refused_as_not_being_csv(kind):
    with pytest.raises(InputError, match="this is not a CSV file"):
        read_csv(binary_file(kind), SCHEMA)
    with pytest.raises(InputError, match="this is not a CSV file"):
        schema_of_csv(binary_file(kind))


def test_utf16_is_not_taken_for_a_binary_file():
    assert read_csv("a,b,note\n1,2,ā\n".encode("utf-16"), SCHEMA).rows == [(1, 2)]
    with pytest.raises(InputError, match="UTF-16 without a byte order mark"):
        read_csv("a,b\n1,2\n".encode("utf-16-le"), SCHEMA)


def test_a_short_row_is_refused():
    with pytest.raises(InputError, match="line 2 has 1 cells"):
        read_csv(b"a,b\n1\n", SCHEMA)


@pytest.mark.parametrize("content", [b"a,b\n1,2\n1e999,2\n", b"a;b\n1;2\n1e999;2\n"])
def test_a_number_that_overflows_is_refused_under_any_delimiter(content):
    with pytest.raises(InputError, match='line 3: the column "a" has "1e999"'):
        read_csv(content, SCHEMA)
