"""Bytes that stay where they arrived."""

from collections.abc import Sequence

from serving.worker.shared_buffer import Lease

Buffer = bytes | bytearray | memoryview


class Chunks:
    """Stands in for the content of a large item in the server. The worker gets it in one piece.

    With a lease, there is one part, and it ends where the lease does. Keep this object, not that part.
    """

    __slots__ = ("_size", "lease", "parts")

    def __init__(self, parts: Sequence[Buffer], lease: Lease | None = None) -> None:
        self.parts = parts
        self.lease = lease
        self._size = sum(map(len, parts))

    def __len__(self) -> int:
        return self._size

    def __bytes__(self) -> bytes:
        return b"".join(self.parts)

    def split(self, position: int) -> tuple[bytes, "Chunks"]:
        """A copy of the bytes before this position, and the rest."""
        first, *others = self.parts if self.parts and len(self.parts[0]) >= position else [bytes(self)]
        return bytes(first[:position]), Chunks([memoryview(first)[position:], *others], self.lease)


def parts_of(content: Buffer | Chunks) -> Sequence[Buffer]:
    return content.parts if isinstance(content, Chunks) else [content]
