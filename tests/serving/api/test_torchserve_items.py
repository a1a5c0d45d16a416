"""What a body on /predictions becomes for any runtime, and for a TorchServe handler."""

import json

import httpx
import pytest

from backends.execution.pipeline import decode_item
from backends.runtimes.torchserve.protocol import details_of
from serving.api.torchserve.items import item_of
from serving.errors import ModelbayError


def item(content_type=None, **body):
    request = httpx.Request(
        "POST", "/", headers={"content-type": content_type} if content_type else {}, **body
    )
    return item_of(request.read(), {name.lower(): value for name, value in request.headers.raw}, "", 5)


FORM = "application/x-www-form-urlencoded"


@pytest.mark.parametrize(
    ("made", "value", "fields"),
    [
        (item(content=b"text"), b"text", {"body": b"text"}),
        (item("text/plain; charset=utf-8", content="é"), "é", {"body": "é".encode()}),
        (item("text/plain", content=b"\xff"), b"\xff", {"body": b"\xff"}),
        (item("application/json", content=b"[1]"), [1], {"body": b"[1]"}),
        (item("application/json", content=b"\xef\xbb\xbf[1]"), [1], {"body": b"\xef\xbb\xbf[1]"}),
        (item("application/json", content=b"[1"), b"[1", {"body": b"[1"}),
        (item(FORM, content=b"x=a+b%21"), "a b!", {"x": b"a b!"}),
        (item(FORM, content=b"data=1&k=%ff"), "1", {"data": b"1", "k": b"\xff"}),
        (item(FORM, content=b"a=1&a=2&b&c"), {"a": "2", "b": ""}, {"a": b"2", "b": b""}),
        (item(FORM, content=b'{"a": 1}'), {"a": 1}, {}),
        (item(FORM, content=b"plain words"), "plain words", {}),
        (item(FORM, content=b"if a = b"), "if a = b", {"if a ": b" b"}),
        (item(FORM, content=b"\xff=\0"), b"\xff=\0", {"\ufffd": b"\0"}),
        (item(content=b'{"a": 1}\r\n'), {"a": 1}, {"body": b'{"a": 1}\r\n'}),
        (item(content="[1]".encode("utf-16")), [1], {"body": "[1]".encode("utf-16")}),
        (item(content=b"[sic]"), b"[sic]", {"body": b"[sic]"}),
        (item("application/octet-stream", content=b"[1]"), b"[1]", {"body": b"[1]"}),
        (item("text/csv", content=b"a\n1"), b"a\n1", {"body": b"a\n1"}),
        (item(files={"image": b"\xff\r\n"}), b"\xff\r\n", {"image": b"\xff\r\n"}),
        (item(files={"data": (None, b"\xff")}), b"\xff", {"data": b"\xff"}),
        (
            item(files={"a": b"\xff", "b": ("b", b"[1]", "application/json")}, data={"c": "é"}),
            {"a": {"b64": "/w=="}, "b": [1], "c": "é"},
            {"a": b"\xff", "b": b"[1]", "c": "é".encode()},
        ),
    ],
)
def test_the_item_is_neutral_and_the_envelope_keeps_the_fields(made, value, fields):
    assert decode_item(made) == value
    given = details_of(made).fields
    assert {each.name: made.content if each.content is None else each.content for each in given} == fields


@pytest.mark.parametrize(
    ("content_type", "content", "words"),
    [
        ("application/json", json.dumps([[[[[[1]]]]]]), "max_json_depth"),
        ("multipart/form-data", "x", "no boundary"),
        ("multipart/form-data; boundary=b", "junk", "cut short or malformed"),
        (
            "multipart/form-data; boundary=b",
            '--b\r\nContent-Disposition: form-data; name="a"\r\n\r\n1',
            "cut",
        ),
        pytest.param(FORM, "a=1&" * 10_001, "more than 10,000 fields", id="many"),
    ],
)
def test_a_bad_body_is_refused(content_type, content, words):
    with pytest.raises(ModelbayError, match=words):
        item(content_type, content=content)
