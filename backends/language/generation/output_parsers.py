"""Turn a sequence's new tokens into its answer: text, JSON or tool calls."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from backends.language.generation.chat import tool_tags
from backends.language.generation.structured.constraints import Constraint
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
        """What the next token must satisfy. While there is one, it alone ends the answer."""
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


class ConstrainedParser(OutputParser):
    """For an answer that follows a grammar from its first token: JSON, or calls in `<tool_call>` tags."""

    def __init__(self, stream: TextStream, constraint: Constraint) -> None:
        super().__init__(stream)
        self.constraint = constraint
        self._written = ""

    @property
    def is_done(self) -> bool:
        return self.constraint.is_finished if self.constraint else super().is_done

    def add(self, token: int) -> None:
        assert self.constraint
        self._read(self.constraint.add(token))

    def _read(self, text: str) -> None:
        self._written += text
        if self._written.startswith("<"):  # JSON never does.
            self.tool_calls = [*map(ToolCall._make, tool_tags.read_calls(self._written))]
        else:
            self.text += text


class TriggeredParser(ConstrainedParser):
    """For an answer that is free text until the model opens a `<tool_call>`, and constrained from there."""

    def __init__(self, stream: TextStream, constraint: Constraint) -> None:
        super().__init__(stream, constraint)
        self._for_calls = constraint
        self.constraint = None
        stream.add_stops([tool_tags.OPEN])

    def add(self, token: int) -> None:
        if self.constraint:
            super().add(token)
            return
        self.text += self._stream.add(token)
        if not self._stream.stopped_at.startswith(tool_tags.OPEN):
            return
        # The tag's last token may reach past it, as in a sentence about the tag.
        if self._for_calls.start_with(self._stream.stopped_at):
            self.constraint = self._for_calls
            self._read(self._stream.stopped_at)
        else:
            self.text += self._stream.resume()


class DeclaredFormatParser(OutputParser):
    """For a model whose tokenizer declares the form of its answers, in a `response_template`.

    A call is known once it is whole. From one that cannot be read, the rest of the answer is text.
    """

    def __init__(self, stream: TextStream, parser: Any, *, parallel: bool) -> None:
        """`parser` is transformers'. `stream` must keep special tokens."""
        super().__init__(stream)
        self._parser = parser
        self._parallel = parallel
        self._unread = ""
        """What has been written since the answer last grew."""

    @property
    def is_done(self) -> bool:
        return super().is_done or (bool(self.tool_calls) and not self._parallel)

    def add(self, token: int) -> None:
        self._feed(self._stream.add(token), last=False)

    def end(self) -> None:
        self._feed(self._stream.end(), last=True)
        if not self._parallel:
            del self.tool_calls[1:]

    def _feed(self, text: str, *, last: bool) -> None:
        if self._parser is None:
            self.text += text
            return
        self._unread += text
        try:
            for event in self._parser.feed(text):
                self._handle(event)
            if last:
                _, events = self._parser.finalize()
                for event in events:
                    self._handle(event)
        except (ValueError, LookupError, TypeError):
            self._parser = None
            self.text += self._unread

    def _handle(self, event: dict[str, Any]) -> None:
        if event["field"] == "tool_calls":
            if event["type"] != "region_close":
                return
            value = event["value"]
            self.tool_calls += [*map(_declared_call, value if isinstance(value, list) else [value])]
        elif event["type"] != "region_chunk":
            return
        elif event["field"] == "content":
            self.text = (self.text + event["text"]).lstrip()
        else:
            self.reasoning = (self.reasoning + event["text"]).lstrip()
        self._unread = ""


def _declared_call(value: Any) -> ToolCall:
    function = value["function"] if "function" in value else value  # noqa: SIM401
    name = str(function["name"])
    arguments = function.get("arguments", {})
    return ToolCall(
        name, arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    )
