"""A model's chat template: what it can write, found by trial, and the prompt for a conversation."""

import inspect
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Literal

import jinja2

from backends.errors import InputError
from backends.language.generation.chat import tool_tags
from backends.language.generation.chat.messages import Turn, pictures_of, text_of, text_part

ToolFormat = Literal["tool_call", "own", "prompted"]
"""The template teaches `<tool_call>`, the tokenizer declares another form, or modelbay adds instructions."""

_RESERVED_VARIABLES = ("messages", "conversations")
_QUESTION = {"role": "user", "content": [text_part("A question?")]}
_ANSWER = {"role": "assistant", "content": [text_part("The answer.")]}
_TRIAL_TOOL = {
    "type": "function",
    "function": {
        "name": "look_up",
        "description": "TRIAL-DESCRIPTION",
        "parameters": {
            "type": "object",
            "properties": {"word": {"type": "string", "description": "A word."}},
            "required": ["word"],
        },
    },
}
_TRIAL_CALL = {
    "id": "call00001",
    "type": "function",
    "function": {"name": "look_up", "arguments": {"word": "TRIAL-ARGUMENT"}},
}
_TRIAL_TURNS = [
    _QUESTION,
    {"role": "assistant", "content": [text_part("")], "tool_calls": [_TRIAL_CALL]},
    {"role": "tool", "content": [text_part("TRIAL-RESULT")], "tool_call_id": "call00001", "name": "look_up"},
]
_TAGGED_TRIAL_CALL = re.compile(rf'{tool_tags.OPEN}\s*\{{"name"[^<]*TRIAL-ARGUMENT')


class ChatTemplate:
    """A tokenizer's chat template. The model's runner owns it."""

    def __init__(self, tokenizer: Any, *, takes_pictures: bool = False) -> None:
        """An image-and-text model's template takes a message's content as a list of parts."""
        self.takes_pictures = takes_pictures
        self._tokenizer = tokenizer
        templates = tokenizer.chat_template
        self.exists = "default" in templates if isinstance(templates, dict) else bool(templates)
        self._reserved = {*inspect.signature(tokenizer.apply_chat_template).parameters, *_RESERVED_VARIABLES}

    def render(
        self,
        turns: Sequence[Turn],
        tools: Sequence[Any] = (),
        variables: Mapping[str, Any] | None = None,
        *,
        needs_tags: bool = False,
    ) -> str:
        """Return the prompt for the assistant's next turn.

        With `needs_tags`, a model that has its own form of tool calls is taught `<tool_call>` instead.
        """
        if not self.exists:
            raise InputError("this model has no chat template; send a prompt, as /v1/completions does")
        if reserved := sorted(self._reserved.intersection(variables or ())):
            message = (
                f'"chat_template_kwargs" is for the template\'s own variables, and cannot set {reserved[0]}'
            )
            raise InputError(message, param="chat_template_kwargs")
        uses_tools = bool(tools) or any("tool_calls" in turn for turn in turns)
        if uses_tools and not self._writes_tools(tools, needs_tags=needs_tags):
            turns = tool_tags.as_plain_turns(turns)
            if tools:
                turns = self._with_instructions(turns, tool_tags.instructions(tools))
            tools = ()
        try:
            return self._apply(turns, tools, add_generation_prompt=True, **variables or {})
        except (jinja2.TemplateError, TypeError, ValueError, OverflowError) as error:
            raise InputError(f"the model's chat template refuses these messages: {error}") from None

    @cached_property
    def tool_format(self) -> ToolFormat:
        if _TAGGED_TRIAL_CALL.search(self._tool_trial):
            return "tool_call"
        declared = getattr(self._tokenizer, "response_template", None) or {}
        return "own" if "tool_calls" in declared.get("fields", ()) else "prompted"

    def end_of_turn(self, special_tokens: Mapping[str, int]) -> int | None:
        """Return the special token with which the template closes an answer, if it has one.

        The last answer counts first: gpt-oss closes earlier ones with the token that also ends its reasoning.
        """
        for turns in ([_QUESTION, _ANSWER], [_QUESTION, _ANSWER, _QUESTION]):
            following = self._trial(turns).partition(text_of(_ANSWER))[2].lstrip()
            if closers := [token for token in special_tokens if following.startswith(token)]:
                return special_tokens[max(closers, key=len)]
        return None

    def _writes_tools(self, tools: Sequence[Any], *, needs_tags: bool) -> bool:
        """Whether to leave the tools, the earlier calls and their results to the template."""
        if not tools and isinstance(self._tokenizer.chat_template, dict):
            return False  # Its template for tools is chosen only when there are some.
        if self.tool_format == "own":
            return bool(self._tool_trial) and not needs_tags
        return self.tool_format == "tool_call"

    def _with_instructions(self, turns: list[Turn], instructions: str) -> list[Turn]:
        first, *rest = turns
        if first["role"] == "system":
            return [
                first | {"content": [*pictures_of(first), text_part(f"{text_of(first)}\n\n{instructions}")]},
                *rest,
            ]
        if self._takes_system_turn:
            return [{"role": "system", "content": [text_part(instructions)]}, *turns]
        return [first | {"content": [text_part(f"{instructions}\n"), *first["content"]]}, *rest]

    @cached_property
    def _takes_system_turn(self) -> bool:
        system = {"role": "system", "content": [text_part("TRIAL-SYSTEM")]}
        return "TRIAL-SYSTEM" in self._trial([system, _QUESTION])

    @cached_property
    def _tool_trial(self) -> str:
        """A conversation with a tool, a call and its result. Empty unless the template writes all three."""
        text = self._trial(_TRIAL_TURNS, [_TRIAL_TOOL])
        is_whole = all(mark in text for mark in ("TRIAL-DESCRIPTION", "TRIAL-ARGUMENT", "TRIAL-RESULT"))
        return text if is_whole else ""

    def _trial(self, turns: Sequence[Turn], tools: Sequence[Any] = ()) -> str:
        try:
            return self._apply(turns, tools)
        except Exception:  # A template is the model's own code. Requests will show what is wrong with it.
            return ""

    def _apply(self, turns: Sequence[Turn], tools: Sequence[Any], /, **variables: Any) -> str:
        messages = [turn | {"content": self._content_of(turn)} for turn in turns]
        return str(
            self._tokenizer.apply_chat_template(messages, [*tools] or None, tokenize=False, **variables)
        )

    def _content_of(self, turn: Turn) -> Any:
        """Templates that take parts in other turns may still expect a tool's result as a string."""
        is_text_result = turn["role"] == "tool" and not pictures_of(turn)
        return turn["content"] if self.takes_pictures and not is_text_result else text_of(turn)
