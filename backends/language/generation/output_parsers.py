"""Turn a sequence's new tokens into its answer."""

from collections.abc import Sequence
from typing import NamedTuple

from backends.language.generation.structured.constraints import Constraint
from backends.language.generation.structured.schemas import CompiledSchema
from backends.language.generation.text_stream import TextStream


class ToolCall(NamedTuple):
    name: str
    arguments: str


class OutputParser:
    """Reads the tokens as plain text. A `Generation` owns it.

    In all parsers, the texts and each call's arguments only ever grow, so they can be streamed as they are.
    """

    def __init__(self, stream: TextStream) -> None:
        self.text = ""
        self.reasoning = ""
        self.tool_calls: list[ToolCall] = []
        self.constraint: Constraint | None = None
        """What the next token must satisfy. While there is one, no stop token or string ends the answer."""
        self._stream = stream

    @property
    def is_done(self) -> bool:
        return self._stream.stopped

    def stop_at(self, stops: Sequence[str]) -> None:
        """From now on, these strings end the answer."""
        self._stream.add_stops(stops)

    def add(self, token: int) -> None:
        self.text += self._stream.add(token)

    def end(self) -> None:
        self.text += self._stream.end()


class JsonParser(OutputParser):
    """For an answer that follows a schema from its first token."""

    def __init__(self, stream: TextStream, constraint: Constraint, schema: CompiledSchema) -> None:
        super().__init__(stream)
        self.constraint = constraint
        self._schema = schema

    @property
    def is_done(self) -> bool:
        assert self.constraint
        return self.constraint.is_finished

    def add(self, token: int) -> None:
        assert self.constraint
        self.text += self.constraint.add(token)
        if self.is_done:
            self._schema.check(self.text)
