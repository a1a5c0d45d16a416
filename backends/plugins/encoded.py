"""An output that its runner has encoded itself, as the runners of other servers' models must."""

from msgspec import Struct

from backends.messages import Outcome, ReplyHead, Tensor


class Encoded(Struct, frozen=True):
    """May stand for a result or a piece. `content` is JSON, unless it is raw or the data of `tensors`."""

    content: bytes = b""
    tensors: tuple[Tensor, ...] = ()
    is_raw: bool = False
    non_finite: bool = False
    head: ReplyHead | None = None
    error: str | None = None
    """Fails the item, with the head's status. The content goes along, for the model's own protocol."""

    def write_to(self, outcome: Outcome) -> Outcome:
        outcome.output = self.content
        outcome.tensors = self.tensors
        outcome.is_raw = self.is_raw
        outcome.non_finite = self.non_finite
        outcome.head = self.head
        if self.error is not None:
            outcome.error = self.error[:4000].encode(errors="replace").decode()
            outcome.callers_fault = self.head is not None and 400 <= self.head.status < 500
        return outcome
