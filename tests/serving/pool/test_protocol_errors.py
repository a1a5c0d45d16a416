"""A worker that breaks the protocol is ended, and the error says so instead of blaming the system."""

import os
import signal

import pytest

from tests.servers import refused, wait_until

# The handler writes to the worker's channel, as stray code might.
HANDLER = """
    import gc, time
    from serving.worker.protocol import Channel, hang_up

    def misbehave(how):
        [channel] = [each for each in gc.get_objects() if type(each) is Channel]
        if how == "hang up":
            hang_up(channel.socket)
        elif how == "text":
            channel.socket.sendall(b"a line for some log file")
        else:
            frame = bytes.fromhex(how)
            channel.socket.sendall(len(frame).to_bytes(4) + frame)
        time.sleep(600)

    class Model:
        def __init__(self, context):
            if "at_load" in context.options:
                misbehave(context.options["at_load"])

        def predict(self, items, contexts):
            return [item if item == "fine" else misbehave(item) for item in items]
"""
FRAMES = {
    "not msgpack": ("c1", "malformed"),
    "wrong type": ("9101", "Expected `array`, got `int`"),
    "not UTF-8": ("91919300c400a1ff", "UTF-8"),
    "unknown id": ("91919163", "99"),
    "no frame": ("text", "not a frame"),
}


@pytest.fixture
def model(server, folder, name):
    return server.add(folder({"handler.py": HANDLER}), name)


def failure(server, item):
    reply = server.http.post("/api/v1/backends/b/predict", json={"input": item})
    assert reply.json()["error"]["code"] == "worker_crashed", reply.text
    return reply.json()["error"]["message"]


@pytest.mark.parametrize(
    "fault",
    [each if each == "wrong type" else pytest.param(each, marks=pytest.mark.slow) for each in FRAMES],
)
def test_a_bad_frame_is_reported_as_a_protocol_error(server, model, fault):
    frame, cause = FRAMES[fault]
    server.client.start("b", model, worker_timeout=5)
    message = failure(server, frame)
    assert ("protocol error" in message, cause in message, "memory" in message) == (True, True, False), (
        message
    )
    assert server.output("b", "fine") == "fine"


def test_a_bad_frame_fails_a_load_with_its_cause(server, model):
    with refused("load_failed", "protocol error", "malformed"):
        server.client.start("b", model, options={"at_load": "c1"})


@pytest.mark.slow
def test_a_worker_that_the_server_had_to_kill_is_not_said_to_be_out_of_memory(server, model):
    server.client.start("b", model)
    message = failure(server, "hang up")
    assert ("the server killed it" in message, "memory" in message) == (True, False), message


def test_a_sigkill_from_elsewhere_still_points_at_memory(server, puppet, tmp_path):
    server.client.start("b", server.add(puppet(gate=str(tmp_path / "never"))), wait=False)
    os.kill(wait_until(lambda: server.pids("b"))[0], signal.SIGKILL)
    assert "when memory runs out" in wait_until(lambda: server.client.backend("b")["last_error"])
