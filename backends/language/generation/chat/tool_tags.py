"""The `<tool_call>` form of Qwen and Hermes: its grammar, its reader, and a prompt that teaches it."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from backends.language.generation.chat.messages import Turn, pictures_of, text_of, text_part

OPEN = "<tool_call>"
CLOSE = "</tool_call>"

_CALL_LINE = re.compile(r'\{"name": "([^"]*)", "arguments": (.*)')
_CALL_START = re.compile(rf"{OPEN}\s*(\{{|\Z)")
_INSTRUCTIONS = f"""You can call these functions, whose arguments are described by JSON schemas:
<tools>
{{tools}}
</tools>

Write each call in this form:
{OPEN}
{{{{"name": "the function's name", "arguments": {{{{...}}}}}}}}
{CLOSE}
Its result comes back in <tool_response> tags."""


def grammar_rules(arguments: Mapping[str, str], literal: Callable[[str], str]) -> str:
    """Define the rule `call`. `arguments` has each function's rule by name, and `literal` spells a tag."""
    heads = [json.dumps(f'{{"name": "{name}", "arguments": ') for name in arguments]
    choices = " | ".join(f"{head} arguments_{index}" for index, head in enumerate(heads))
    return "\n".join(
        [
            rf'call: {literal(OPEN)} "\n"? ({choices}) "}}\n" {literal(CLOSE)}',
            *(f"arguments_{index}: {rule}" for index, rule in enumerate(arguments.values())),
        ]
    )


def read_call(text: str) -> tuple[str, str] | None:
    """Return the name and the arguments so far, from the start of a text that follows the grammar.

    A call is one line, and its last brace is not the arguments'. Until the line ends, any brace may be that.
    """
    found = _CALL_LINE.search(text)
    return (found[1], found[2].removesuffix("}")) if found else None


def split_at_call(text: str) -> tuple[str, str]:
    """Split free text where a call starts, or where one might if more were written."""
    if found := _CALL_START.search(text):
        return text[: found.start()], text[found.start() :]
    before, bracket, after = text.rpartition("<")
    return (before, bracket + after) if bracket and OPEN.startswith(bracket + after) else (text, "")


def instructions(tools: Sequence[Any]) -> str:
    return _INSTRUCTIONS.format(tools="\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools))


def as_plain_turns(turns: Sequence[Turn]) -> list[Turn]:
    """Write calls into the assistant's text, and results into the user's, for a template without tools."""
    plain: list[Turn] = []
    follows_result = False
    for turn in turns:
        role, content = turn["role"], turn["content"]
        if role == "tool":
            role = "user"
            content = [*pictures_of(turn), text_part(f"<tool_response>\n{text_of(turn)}\n</tool_response>")]
        elif "tool_calls" in turn:
            calls = [json.dumps(call["function"], ensure_ascii=False) for call in turn["tool_calls"]]
            said = [part for part in content if part != text_part("")]
            content = [*said, text_part("\n".join(f"{OPEN}\n{call}\n{CLOSE}" for call in calls))]

        if follows_result and role == "user":  # Some templates insist that the roles alternate.
            plain[-1]["content"] += content
        else:
            plain.append({"role": role, "content": [*content]})
        follows_result = turn["role"] == "tool"
    return plain
