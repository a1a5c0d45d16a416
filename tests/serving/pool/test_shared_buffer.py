"""Large tensors are read into memory that the workers share, and no request's bytes replace another's."""

import json
import os
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from backends.messages import Call, Item
from serving.pool.request import Request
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


def bytes_in_shared_buffer(server):
    for link in Path(f"/proc/{server.process.pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            if "modelbay-inputs" in link.readlink().name:
                return 512 * link.stat().st_blocks
    raise AssertionError("the server has no shared buffer")


def checksum_in_answer(connection):
    return json.loads(read_response(connection)[2])["outputs"][0]["data"][0]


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


def test_the_servers_copy_of_a_request_does_not_keep_its_lease():
    buffer = shared_buffer.SharedBuffer()
    lease = buffer.lease_for_body(16 * MIB)
    lease.view[:4] = b"kept"
    copy = Request("id", [Item(Chunks([lease.view], lease), False)], b"{}", False, "inputs").copy("copy")
    del lease
    buffer.lease_for_body(16 * MIB).view[:4] = b"next"
    assert copy.items[0].content[:4] == b"kept"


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


def test_a_refused_body_never_reaches_the_shared_buffer(launch, folder):
    server = launch(MODELBAY_TOKEN="a-token-for-this-test", MODELBAY_MAX_BODY_SIZE="2MiB")
    server.client.start("b", server.add(folder(checksums.bundle())))
    token = {"Authorization": "Bearer a-token-for-this-test"}
    with Clients(server) as clients:
        for size, offered, status in ((MIB, {}, 401), (3 * MIB, token, 413)):
            body, headers = tensor_request(os.urandom(size))
            assert read_response(clients.send(post(checksums.INFER, body, **headers, **offered)))[0] == status
    assert bytes_in_shared_buffer(server) == 0
    server.http.headers.update(token)
    assert checksums.is_right(server.http, os.urandom(MIB))
    assert bytes_in_shared_buffer(server) >= MIB


def test_the_rest_of_a_body_that_was_refused_halfway_overwrites_no_other(launch, folder, tmp_path):
    server = launch(MODELBAY_MAX_QUEUE_SIZE="2MiB", MODELBAY_MAX_BODY_SIZE="8MiB")
    server.client.start("b", server.add(folder(checksums.bundle())))
    refused, waiting, gate = request_for(bytes(6 * MIB)), os.urandom(MIB), tmp_path / "gate"
    with Clients(server) as clients:
        clients.send(request_for(b"1", gate=str(gate)))
        wait_until(gate.with_suffix(".reached").exists)
        too_much = clients.send(refused[: 3 * MIB])
        assert read_response(too_much)[0] == 429

        staying = clients.send(request_for(waiting))
        wait_until(lambda: server.client.backend("b")["queue"] == 1)
        too_much.sendall(refused[3 * MIB :] + request_for(b"2"))
        wait_until(lambda: server.client.backend("b")["queue"] == 2)
        gate.touch()
        assert checksum_in_answer(staying) == zlib.crc32(waiting)
        assert checksum_in_answer(too_much) == zlib.crc32(b"2")
    assert bytes_in_shared_buffer(server) <= 3 * MIB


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
        return sum("modelbay-inputs" in mapping.path for mapping in maps)

    wait_until(lambda: buffers() == 1, seconds=10)  # The old pool's is freed.
