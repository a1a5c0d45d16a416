"""Requests written byte by byte, for clients that misbehave in ways that no library would."""

import http.client
import json
import socket
from contextlib import ExitStack


def head(path, length=None, method="POST", **headers):
    """Header names are given with underscores."""
    headers = {"Host": "localhost", "Content-Type": "application/json"} | {
        name.replace("_", "-"): value for name, value in headers.items()
    }
    if length is not None:
        headers["Content-Length"] = length
    lines = [f"{method} {path} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items())]
    return "\r\n".join([*lines, "", ""]).encode()


def post(path, body, **headers):
    content = body if isinstance(body, bytes) else json.dumps(body).encode()
    return head(path, len(content), **headers) + content


def tensor_request(content, **parameters):
    """The body and headers of a /v2 request with one binary tensor, "x"."""
    size = len(content)
    tensor = {"name": "x", "datatype": "UINT8", "shape": [size], "parameters": {"binary_data_size": size}}
    described = json.dumps({"inputs": [tensor], "parameters": parameters}).encode()
    return described + content, {"Inference-Header-Content-Length": str(len(described))}


def read_response(connection):
    """The next answer's status, headers and body. It reads no further than that answer's end."""
    response = http.client.HTTPResponse(connection)
    response.fp = connection.makefile("rb", buffering=0)
    response.begin()
    body = b"".join(iter(lambda: response.read(1 << 16), b""))
    return response.status, {name.lower(): value for name, value in response.getheaders()}, body


def is_closed(connection):
    """Reads whatever comes until the server ends the connection."""
    try:
        while connection.recv(1 << 20):
            pass
    except ConnectionError:
        pass
    return True


class Clients(ExitStack):
    """Opens connections to one server, and closes them all on leaving."""

    def __init__(self, server):
        super().__init__()
        self._address = ("127.0.0.1", int(server.url.rpartition(":")[2]))

    def send(self, content):
        connection = self.enter_context(socket.create_connection(self._address, timeout=60))
        connection.sendall(content)
        return connection
