"""Bytes that stay in the parts in which they arrived."""

from collections.abc import Sequence

Buffer = bytes | bytearray | memoryview


class Chunks:
    """Stands in for the content of a large item in the server. The worker gets it in one piece."""

    __slots__ = ("_size", "parts")

    def __init__(self, parts: Sequence[Buffer]) -> None:
        self.parts = parts
        self._size = sum(map(len, parts))

    def __len__(self) -> int:
        return self._size

    def __bytes__(self) -> bytes:
        return b"".join(self.parts)


def parts_of(content: Buffer | Chunks) -> Sequence[Buffer]:
    return content.parts if isinstance(content, Chunks) else [content]
