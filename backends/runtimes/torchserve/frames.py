"""Read the frames in which TorchServe's Python side writes a batch's results."""

import io
from dataclasses import dataclass

_END_OF_LIST = -1


@dataclass(frozen=True)
class Chunk:
    """One request's part of a frame: its answer, or a piece of that."""

    request_id: str
    status: int
    headers: dict[str, str]
    body: bytes


@dataclass(frozen=True)
class Frame:
    code: int
    """Any but 200 fails all of the frame's requests, with the `message`."""
    message: str
    chunks: list[Chunk]


def parse(content: bytes | bytearray) -> Frame:
    stream = io.BytesIO(content)

    def number() -> int:
        return int.from_bytes(stream.read(4), signed=True)

    def text() -> str:
        return stream.read(number()).decode()

    frame = Frame(number(), text(), [])
    while (id_length := number()) != _END_OF_LIST:
        if stream.tell() >= len(content):
            raise ValueError("the handler wrote something other than a whole response to cl_socket")
        request_id = stream.read(id_length).decode()
        text()  # The content type, which is among the headers too.
        status = number()
        text()  # The reason phrase.
        headers = {text(): text() for _ in range(number())}
        frame.chunks.append(Chunk(request_id, status, headers, stream.read(number())))
    return frame
