"""How long a batch keeps trying, on a fake client and clock."""

from types import SimpleNamespace

import pytest

from serving.client.batch import sending
from serving.client.batch.rows import Row
from serving.errors import ModelbayError
from tests.servers import refused


@pytest.fixture
def output_after_failures(monkeypatch):
    """Sends a row whose tries each take this long and fail, for an hour."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now, sleep=lambda _: None)
    monkeypatch.setattr(sending, "time", clock)

    def output(error, seconds):
        def predict_batch(id, rows):
            clock.now += seconds
            if clock.now < 3600:
                raise error
            return {"results": [{"output": "answered"}], "model": {"name": "m", "version": "1"}}

        sender = sending.Sender(SimpleNamespace(predict_batch=predict_batch), "b", {}, print)
        [[row]] = sender.answered(iter([Row(input=1)]))
        return row.output

    return output


@pytest.mark.parametrize(
    ("code", "seconds"), [("connection_failed", 1), ("connection_failed", 10.1), ("not_ready", 60)]
)
def test_an_outage_ends_the_run_even_if_each_try_is_slow(output_after_failures, code, seconds):
    with refused(code, "down"):
        output_after_failures(ModelbayError(code, "down"), seconds)


@pytest.mark.parametrize(
    ("code", "status", "seconds"), [("queue_full", 429, 1), ("unexpected_response", 504, 60)]
)
def test_a_busy_server_is_waited_for(output_after_failures, code, status, seconds):
    assert output_after_failures(ModelbayError(code, "busy", None, status), seconds) == "answered"
