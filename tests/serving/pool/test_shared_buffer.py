"""Large tensors are read into memory that the workers share, and no request's bytes replace another's."""

import os
import zlib
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from backends.messages import Call, Item
from serving.worker import shared_buffer
from serving.worker.chunks import Chunks
from serving.worker.protocol import Batch, frame_batch
from tests import bundles, checksums
from tests.raw_http import Clients, post, read_response, tensor_request
from tests.servers import Server, wait_until

pytestmark = pytest.mark.skipif(not shared_buffer.EXISTS_HERE, reason="the system has no memfd")

MIB = 1 << 20


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shared")
    server = Server(folder, bundles.write(folder / "b", checksums.bundle()), "--log-level", "debug")
    yield server
    server.kill()
    assert "unexpected error" not in server.log


def request_for(content, id="test", **parameters):
    body, headers = tensor_request(content, **parameters)
    return post(checksums.INFER, body, X_Request_Id=id, **headers)


def test_a_range_is_taken_until_its_lease_is_dropped():
    buffer = shared_buffer.SharedBuffer()
    first, second = buffer.lease_for_body(4 * MIB), buffer.lease_for_body(12 * MIB)
    assert buffer.lease_for_body(1) is None
    del first
    assert buffer.lease_for_body(5 * MIB) is None
    assert buffer.lease_for_body(3 * MIB).end == 3 * MIB
    assert buffer.lease_for_batch(16 * MIB).end == second.end + 16 * MIB
    buffer.close()
    assert buffer.lease_for_batch(1) is None


def test_an_input_is_used_in_place_or_copied_or_else_attached():
    own, other = shared_buffer.SharedBuffer(), shared_buffer.SharedBuffer()
    arrived = []
    for buffer, byte in ((own, b"a"), (other, b"b")):
        lease = buffer.lease_for_body(MIB)
        lease.view[:] = b"head" + byte * (MIB - 4)
        arrived.append(Chunks([lease.view], lease).split(4)[1])
    contents = [*arrived, bytes(31 * MIB)]
    batch = Batch([Call(0, "id", Item(content, False), b"{}") for content in contents], None, [])

    _, *attachments = frame_batch(batch, own, leases=[])
    assert batch.shared == {0: (4, MIB), 1: (MIB, 2 * MIB - 4)}
    seen = shared_buffer.map_for_reading(os.dup(own.descriptor))
    assert [seen[start:end] for start, end in batch.shared.values()] == [*map(bytes, arrived)]
    assert attachments == contents[2:]


def test_the_tensor_of_a_client_that_left_stays_until_its_worker_has_read_it(running, tmp_path):
    abandoned, first_gate, second_gate = os.urandom(MIB), tmp_path / "first", tmp_path / "second"
    with Clients(running) as clients:
        clients.send(request_for(b"1", gate=str(first_gate)))
        wait_until(first_gate.with_suffix(".reached").exists)
        clients.send(request_for(b"2", gate=str(second_gate)))
        wait_until(lambda: running.client.backend("b")["queue"] == 1)
        leaving = clients.send(request_for(abandoned, "leaves"))
        wait_until(lambda: running.client.backend("b")["queue"] == 2)
        first_gate.touch()
        wait_until(second_gate.with_suffix(".reached").exists)  # The worker holds both now.
        leaving.close()
        wait_until(lambda: "[leaves] POST" in running.log)

        staying = clients.send(request_for(os.urandom(MIB)))
        wait_until(lambda: running.client.backend("b")["queue"] == 1)
        second_gate.touch()
        assert read_response(staying)[0] == 200
    wait_until(lambda: f"read {zlib.crc32(abandoned)}" in str(running.client.logs("b")), seconds=10)


def test_tensors_stay_apart_beside_stalled_uploads_and_through_a_switch(running, folder):
    new = running.add(folder(checksums.bundle(note="another version")))
    contents = [os.urandom(130_000 + 40_000 * number) for number in range(48)]  # More than the buffer holds.
    with Clients(running) as clients, ThreadPoolExecutor(24) as threads:
        for _ in range(3):
            clients.send(request_for(bytes(2 * MIB))[:-MIB])
        switching = threads.submit(running.client.switch, "b", new)
        while not switching.done():
            assert all(threads.map(lambda content: checksums.is_right(running.http, content), contents))
        assert switching.result()["model"]["version"] == new.partition(":")[2]

    def buffers():
        maps = psutil.Process(running.process.pid).memory_maps(grouped=False)
        return sum("modelbay-inputs" in each.path for each in maps)

    wait_until(lambda: buffers() == 1, seconds=10)  # The old pool's is freed.
