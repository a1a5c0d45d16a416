"""Read OpenAI's chat messages into the turns that transformers' templates take."""

from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct

from backends.errors import InputError

Turn = dict[str, Any]
"""`content` is always a list of parts: {"type": "text", "text"} or {"type": "image"}."""

_ROLES = ("system", "user", "assistant", "tool")


class ImageUrl(Struct):
    url: str


class Part(Struct):
    type: str
    text: str | None = None
    image_url: ImageUrl | str | None = None


class CalledFunction(Struct):
    name: str
    arguments: str | dict[str, Any] = ""


class MessageToolCall(Struct):
    id: str
    function: CalledFunction


class Message(Struct):
    role: str
    content: str | list[Part] | None = None
    reasoning_content: str | None = None
    tool_calls: list[MessageToolCall] | None = None
    tool_call_id: str | None = None
    function_call: Any = None


def text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def text_of(turn: Turn) -> str:
    return "\n".join(part["text"] for part in turn["content"] if part["type"] == "text")


def pictures_of(turn: Turn) -> list[dict[str, str]]:
    return [part for part in turn["content"] if part["type"] == "image"]


def to_turns(messages: list[Message], *, takes_pictures: bool) -> list[Turn]:
    turns = []
    calls: dict[str | None, dict[str, Any]] = {}
    call_count = 0
    for message in messages:
        turn: Turn = {"role": _role_of(message), "content": _parts_of(message, takes_pictures=takes_pictures)}
        for call in message.tool_calls or ():
            call_count += 1
            calls[call.id] = _template_call(call.function, call_count)
            turn.setdefault("tool_calls", []).append(calls[call.id])
        if message.tool_calls and message.reasoning_content:  # Some models go on with it after the result.
            turn["reasoning_content"] = message.reasoning_content
        if message.role == "tool":
            if not (answered := calls.get(message.tool_call_id)):
                raise InputError('a tool message needs the "tool_call_id" of an earlier message\'s tool call')
            turn |= {"tool_call_id": answered["id"], "name": answered["function"]["name"]}
        turns.append(turn)
    return turns


def picture_urls(messages: list[Message]) -> list[str]:
    """In the order of the turns' image parts."""
    parts = [part for message in messages if isinstance(message.content, list) for part in message.content]
    found = [part.image_url for part in parts if part.type == "image_url" and part.image_url]
    return [url if isinstance(url, str) else url.url for url in found]


def _role_of(message: Message) -> str:
    role = "system" if message.role == "developer" else message.role
    if role == "function" or message.function_call:
        raise InputError(
            'function calls are not served in their old form; use "tool_calls" and the role tool'
        )
    if role not in _ROLES:
        raise InputError(f"a role is system, user, assistant or tool (got {role[:50]!r})")
    if message.tool_calls and role != "assistant":
        raise InputError(f'only an assistant message has "tool_calls", not a {role} message')
    return role


def _parts_of(message: Message, *, takes_pictures: bool) -> list[dict[str, str]]:
    if message.content is None and not message.tool_calls:
        raise InputError(f'a {message.role} message needs "content"')
    if not message.content:
        return [text_part("")]
    if isinstance(message.content, str):
        return [text_part(message.content)]
    return [_template_part(part, takes_pictures=takes_pictures) for part in message.content]


def _template_part(part: Part, *, takes_pictures: bool) -> dict[str, str]:
    if part.type == "text":
        if part.text is None:
            raise InputError('a text part needs "text"')
        return text_part(part.text)
    if part.type == "image_url" and takes_pictures:
        if not part.image_url:
            raise InputError('an image_url part needs "image_url": {"url": "data:..."}')
        return {"type": "image"}
    takes = "text and image_url" if takes_pictures else "text"
    raise InputError(f"this model takes {takes}, not {part.type[:50]!r} content")


def _template_call(function: CalledFunction, number: int) -> dict[str, Any]:
    """Templates take the arguments as an object. Some insist on an id of nine letters and digits."""
    arguments = function.arguments or {}
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):  # A client may send back a call that was cut short.
            arguments = msgspec.json.decode(arguments, type=dict[str, Any])
    return {
        "id": f"call{number:05}",
        "type": "function",
        "function": {"name": function.name, "arguments": arguments},
    }
