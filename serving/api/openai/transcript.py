"""Write generated text as OpenAI does: in one answer, or as server-sent events."""

import itertools
import secrets
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from serving.api.openai.common import decoded, outputs
from serving.api.openai.event_stream import event_stream, send_events
from serving.api.request import HttpRequest
from serving.api.response import Response, json_response
from serving.lifecycle.backend import Backend
from serving.pool.request import Answer, Piece, Request
from storage.records import Version


class ToolCall(msgspec.Struct):
    arguments: str
    name: str | None = None
    """Only a call's first piece has it."""
    index: int | None = None
    """A piece needs it. In a whole output, it is the call's place in the list."""


class Text(msgspec.Struct):
    text: str
    logprobs: list[dict[str, Any]] | None = None
    finish_reason: str | None = None
    reasoning_content: str = ""
    tool_calls: list[ToolCall] = []


class _Sent(msgspec.Struct):
    """How much of one choice a stream has sent."""

    text: int = 0
    reasoning: int = 0
    logprobs: int = 0
    arguments: dict[int | None, int] = {}
    """By the call's index."""

    def add(self, piece: Text) -> None:
        self.text += len(piece.text)
        self.reasoning += len(piece.reasoning_content)
        self.logprobs += len(piece.logprobs or ())
        for call in piece.tool_calls:
            self.arguments[call.index] = self.arguments.get(call.index, 0) + len(call.arguments)

    def rest_of(self, whole: Text) -> Text:
        calls = []
        for index, call in enumerate(whole.tool_calls):
            if index not in self.arguments:
                calls.append(ToolCall(call.arguments, call.name, index))
            elif arguments := call.arguments[self.arguments[index] :]:
                calls.append(ToolCall(arguments, index=index))
        return Text(
            text=whole.text[self.text :],
            logprobs=(whole.logprobs or [])[self.logprobs :] or None,
            finish_reason=_finish_reason(whole),
            reasoning_content=whole.reasoning_content[self.reasoning :],
            tool_calls=calls,
        )


class Transcript:
    """One request's answer, in the completions format. It remembers what a stream has sent so far."""

    _prefix = "cmpl"
    _object = "text_completion"
    _chunk_object = "text_completion"

    def __init__(self, request_id: str, model: str, choices_per_prompt: int) -> None:
        self._head = {"id": f"{self._prefix}-{request_id}", "created": int(time.time()), "model": model}
        self._choices_per_prompt = choices_per_prompt
        self._offsets: Counter[int] = Counter()
        self._sent: dict[int, _Sent] = {}
        """By the choice's index."""

    def whole(self, answer: Answer) -> Response:
        choices = [
            self._choice(index, text, in_stream=False) for index, text in enumerate(outputs(answer, Text))
        ]
        return json_response(self._envelope(self._object, answer.version, choices, usage=self._usage(answer)))

    async def stream(
        self, http: HttpRequest, backend: Backend, request: Request, *, with_usage: bool
    ) -> None:
        """Run the request, and send its text as it is made."""

        async def send(events: Sequence[Piece | Answer]) -> None:
            await send_events(http, (chunk for event in events for chunk in self._chunks(event, with_usage)))

        request.on_pieces = send
        async with event_stream(http):
            await send([await backend.predict(request)])
            await http.write(b"data: [DONE]\n\n")

    def _chunks(self, event: Piece | Answer, with_usage: bool) -> Iterator[dict[str, Any]]:
        texts = {event.index: decoded(event.outcome, Text)} if isinstance(event, Piece) else self._rest(event)
        for index, text in texts.items():
            yield self._envelope(
                self._chunk_object, event.version, [self._choice(index, text, in_stream=True)]
            )
            self._sent.setdefault(index, _Sent()).add(text)
        if with_usage and isinstance(event, Answer):
            yield self._envelope(self._chunk_object, event.version, [], usage=self._usage(event))

    def _rest(self, answer: Answer) -> dict[int, Text]:
        """What the pieces have not brought: the reasons, and everything from a model that does not stream."""
        texts = enumerate(outputs(answer, Text))
        return {index: self._sent.get(index, _Sent()).rest_of(text) for index, text in texts}

    def _envelope(self, kind: str, version: Version, choices: list[Any], **more: Any) -> dict[str, Any]:
        return self._head | {
            "object": kind,
            "model_version": version.manifest.ref,
            "choices": choices,
            **more,
        }

    def _usage(self, answer: Answer) -> dict[str, Any]:
        prompt = answer.usage["input_tokens"] // self._choices_per_prompt
        completion = answer.usage["output_tokens"]
        usage = {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
        }
        if cached := answer.usage.get("cached_tokens", 0) // self._choices_per_prompt:
            return usage | {"prompt_tokens_details": {"cached_tokens": cached}}
        return usage

    def _choice(self, index: int, text: Text, *, in_stream: bool) -> dict[str, Any]:
        return {
            "index": index,
            **self._content(index, text, in_stream),
            "logprobs": None if text.logprobs is None else self._logprobs(index, text.logprobs),
            "finish_reason": text.finish_reason if in_stream else _finish_reason(text),
        }

    def _content(self, index: int, text: Text, in_stream: bool) -> dict[str, Any]:
        return {"text": text.text}

    def _logprobs(self, index: int, entries: list[dict[str, Any]]) -> dict[str, Any]:
        tokens = [entry["token"] for entry in entries]
        # A character counts for the token that has its first byte.
        lengths = (sum(byte & 0xC0 != 0x80 for byte in entry["bytes"]) for entry in entries)
        *offsets, self._offsets[index] = itertools.accumulate(lengths, initial=self._offsets[index])
        # Tokens that read alike share a key, so the likelier must be written last.
        alternatives = [
            None if entry["top_logprobs"] is None else [entry, *entry["top_logprobs"][::-1]]
            for entry in entries
        ]
        return {
            "tokens": tokens,
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [
                top and {entry["token"]: entry["logprob"] for entry in top} for top in alternatives
            ],
            "text_offset": offsets,
        }


class ChatTranscript(Transcript):
    """The chat format."""

    _prefix = "chatcmpl"
    _object = "chat.completion"
    _chunk_object = "chat.completion.chunk"

    def _content(self, index: int, text: Text, in_stream: bool) -> dict[str, Any]:
        message: dict[str, Any] = {} if index in self._sent else {"role": "assistant"}
        message["content"] = text.text
        if text.reasoning_content:
            message["reasoning_content"] = text.reasoning_content
        if text.tool_calls:
            message["content"] = text.text or None
            message["tool_calls"] = [_tool_call(call, in_stream) for call in text.tool_calls]
        return {"delta" if in_stream else "message": message}

    def _logprobs(self, index: int, entries: list[dict[str, Any]]) -> dict[str, Any]:
        return {"content": entries}


def _finish_reason(whole: Text) -> str:
    return whole.finish_reason or ("tool_calls" if whole.tool_calls else "stop")


def _tool_call(call: ToolCall, in_stream: bool) -> dict[str, Any]:
    """The id is made here, so that a model's output stays the same for the same input."""
    place = {"index": call.index or 0} if in_stream else {}
    if call.name is None:
        return place | {"function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return place | {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}
