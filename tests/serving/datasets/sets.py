"""Read sets in tests, and show their rows as plain values."""

import io
import json

import pytest

from serving.datasets.reading import read_rows
from serving.errors import ModelbayError


def read(content, max_row_bytes=1 << 20, max_depth=10, folder=None):
    file = io.BytesIO(content.encode() if isinstance(content, str) else content)
    return list(read_rows(file, max_row_bytes=max_row_bytes, max_depth=max_depth, folder=folder))


def pairs(rows):
    return [(json.loads(bytes(row.input)), row.expected) for row in rows]


def refusal(content, code="invalid_input", **options):
    with pytest.raises(ModelbayError) as raised:
        read(content, **options)
    assert raised.value.code == code
    return raised.value.message
