"""Output parsers for answers that may call tools: in `<tool_call>` tags, or in the model's own form."""

import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from backends.language.generation.chat import tool_tags
from backends.language.generation.output_parsers import OutputParser, ToolCall
from backends.language.generation.structured.constraints import Constraint
from backends.language.generation.structured.schemas import CompiledSchema
from backends.language.generation.text_stream import TextStream


@dataclass(frozen=True)
class HermesTools:
    """The calls that an answer may make in `<tool_call>` tags."""

    new_constraint: Callable[[], Constraint]
    """For one call."""
    schemas: Mapping[str, CompiledSchema]
    parallel: bool


class HermesToolParser(OutputParser):
    """Reads free text until the model opens a `<tool_call>` and a brace, and holds that call to its grammar.

    Whether another call follows is left to the model: a grammar for several would make it write one.
    """

    def __init__(self, stream: TextStream, calls: HermesTools, prompt_end: str = "") -> None:
        """`prompt_end` is the prompt's last few tokens, which may open the model's reasoning."""
        super().__init__(stream)
        self._calls = calls
        self._prompt_end = prompt_end
        self._held_back = ""
        """Free text that may be the start of a call."""
        self._written = ""
        """Under the present constraint."""
        self._finished_calls: list[ToolCall] = []
        self._last_was_call = False
        self._is_over = False

    @property
    def is_done(self) -> bool:
        return self._is_over or (self.constraint is None and self._stream.stopped)

    def add(self, token: int) -> None:
        if self.constraint:
            self._add_constrained(self.constraint, self.constraint.add(token))
            return
        text, self._held_back = tool_tags.split_at_call(self._held_back + self._stream.add(token))
        self._add_text(text)
        if "{" not in self._held_back or self.is_done:
            return
        if self._is_thinking():
            self._release_held_back()
        else:
            self._start_call((self._held_back + self._stream.restart()).partition("{")[2])

    def end(self) -> None:
        self._held_back += self._stream.end()
        self._release_held_back()

    def _add_text(self, text: str) -> None:
        if text.strip() or not self._last_was_call:
            self.text += text
            self._last_was_call = False

    def _release_held_back(self) -> None:
        self._add_text(self._held_back)
        self._held_back = ""

    def _is_thinking(self) -> bool:
        has_begun = self._prompt_end.rstrip().endswith("<think>") or self.text.lstrip().startswith("<think>")
        return has_begun and "</think>" not in self.text

    def _start_call(self, after_brace: str) -> None:
        """The brace's token may reach past it. What it adds is dropped, unless the grammar has the same."""
        constraint = self._calls.new_constraint()
        start = f"{tool_tags.OPEN}\n{{"
        if constraint.start_with(start + after_brace):
            start += after_brace
        else:
            constraint.start_with(start)
        self.constraint = constraint
        self._held_back = ""
        self._add_constrained(constraint, start)

    def _add_constrained(self, constraint: Constraint, text: str) -> None:
        self._written += text
        if call := tool_tags.read_call(self._written):
            self.tool_calls = [*self._finished_calls, ToolCall(*call)]
        if constraint.is_finished:
            name, arguments = self.tool_calls[-1]
            self._calls.schemas[name].check(arguments)
            self._finished_calls = self.tool_calls
            self._written = ""
            self._last_was_call = True
            self._is_over = not self._calls.parallel
            self.constraint = None


class ForcedToolParser(HermesToolParser):
    """For an answer that has no free text: one call or more, or else JSON under `answer` if that is given."""

    def __init__(
        self, stream: TextStream, calls: HermesTools, first: Constraint, answer: CompiledSchema | None
    ) -> None:
        super().__init__(stream, calls)
        self.constraint = first
        self._answer = answer

    def _add_text(self, text: str) -> None:
        self._is_over |= bool(text.strip())  # The model has gone on to something that is not a call.

    def _add_constrained(self, constraint: Constraint, text: str) -> None:
        if self._answer is None or (self.text + self._written + text).startswith("<"):  # JSON never does.
            super()._add_constrained(constraint, text)
            return
        self.text += text
        if constraint.is_finished:
            self._answer.check(self.text)
            self._is_over = True


class ResponseTemplateParser(OutputParser):
    """For a model whose tokenizer declares the form of its answers, in a `response_template`.

    A call is known once it is whole. From one that cannot be read, or that names a function which was not
    offered, the rest of the answer is text.
    """

    def __init__(self, stream: TextStream, parser: Any, names: Collection[str], *, parallel: bool) -> None:
        """`parser` is transformers'. `stream` must keep special tokens."""
        super().__init__(stream)
        self._parser = parser
        self._names = names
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
            calls = [*map(_declared_call, value if isinstance(value, list) else [value])]
            if any(call.name not in self._names for call in calls):
                raise LookupError("the function was not offered")
            self.tool_calls += calls
            self._unread = ""
        elif event["type"] == "region_chunk":
            self._unread = self._unread.partition(event["text"])[2]
            if event["field"] == "content":
                self.text = (self.text + event["text"]).lstrip()
            else:
                self.reasoning = (self.reasoning + event["text"]).lstrip()


def _declared_call(value: Any) -> ToolCall:
    function = dict(dict(value).get("function", value))
    arguments = function.get("arguments", {})
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if not isinstance(arguments, dict):
        raise TypeError("the arguments are not an object")
    return ToolCall(str(function["name"]), json.dumps(arguments, ensure_ascii=False, allow_nan=False))
