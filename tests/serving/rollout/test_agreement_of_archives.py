import pytest

from backends.messages import Outcome
from serving.rollout.agreement import outcomes_agree


@pytest.mark.parametrize(
    ("body", "output", "agrees"),
    [
        (b"42", b'"42"', True),
        (b"42", b"42", True),
        (b"42", b'"43"', False),
        (b'"cat"', b'"cat"', False),
        (b"cat", b'"cat"', True),
        (b"cat", b'{"b64":"Y2F0"}', True),
        (b"\xff", b'{"b64":"/w=="}', True),
        (b'{\n  "a": 0.5\n}', b'{"a":0.501}', True),
        (b'{\n  "a": 0.5\n}', b'{"a":0.6}', False),
    ],
)
def test_an_archive_and_a_rewrite_are_compared_by_what_their_clients_get(body, output, agrees):
    archive, rewrite = Outcome(0, body, is_raw=True), Outcome(0, output)
    assert outcomes_agree(archive, rewrite, None) is outcomes_agree(rewrite, archive, None) is agrees
