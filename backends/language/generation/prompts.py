"""A causal model's tokenizer: requests into tokens, and tokens into what a caller reads."""

import re
from functools import cached_property
from typing import Annotated, Any

import jinja2
from msgspec import Meta, Struct

from backends.errors import InputError
from backends.language.parameters import as_text, checked

# Each model family's fill-in-the-middle (FIM) tokens: prefix, suffix and middle.
_FIM_TOKENS = (
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<\uff5cfim\u2581begin\uff5c>", "<\uff5cfim\u2581hole\uff5c>", "<\uff5cfim\u2581end\uff5c>"),
)
# Byte-level tokenizers show each byte as one character: itself if it is printable, else one from 256 up.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE}
_BYTES |= {chr(256 + n): byte for n, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}


class Part(Struct):
    type: str
    text: str | None = None


class Message(Struct):
    role: str
    content: str | list[Part] | None = None
    tool_calls: Any = None
    function_call: Any = None


class Prompt(Struct, forbid_unknown_fields=True):
    prompt: str | list[int] | None = None
    suffix: str = ""
    messages: Annotated[list[Message], Meta(min_length=1)] | None = None
    choice: int = 0
    """The index among a prompt's completions, so that they differ under one seed."""


def read_prompt(item: Any) -> Prompt:
    if isinstance(item, list) and item:
        item = {"messages" if isinstance(item[0], dict) else "prompt": item}
    if not isinstance(item, dict):
        item = {"prompt": as_text(item, 'a string, or {"messages": [...]}')}
    prompt = checked(item, Prompt)
    if (prompt.prompt is None) == (prompt.messages is None):
        raise InputError('give either "prompt" or "messages"')
    return prompt


class Vocabulary:
    """A causal model's tokenizer, with its chat template and special tokens. The model's runner owns it."""

    def __init__(self, tokenizer: Any, size: int) -> None:
        self.tokenizer = tokenizer
        self.size = size
        known = tokenizer.get_vocab()
        self._fim_ids = next(
            ([known[token] for token in family] for family in _FIM_TOKENS if set(family) <= known.keys()),
            None,
        )
        self.special = {
            token.content: id for id, token in tokenizer.added_tokens_decoder.items() if token.special
        }
        # Decoded ahead of a single token, which would otherwise lose its leading space.
        self._anchor = self.encode_plain("a")[-1:]
        templates = tokenizer.chat_template
        self.can_chat = "default" in templates if isinstance(templates, dict) else bool(templates)

    def encode_plain(self, text: str) -> list[int]:
        """Tokenize without adding special tokens."""
        return list(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def decode(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def encode(self, prompt: Prompt) -> list[int]:
        if prompt.messages:
            return self.encode_plain(self.render_chat([*map(_chat_turn, prompt.messages)]))
        if prompt.suffix:
            return self._encode_fim(prompt)
        ids = (
            prompt.prompt
            if isinstance(prompt.prompt, list)
            else self.tokenizer.encode(prompt.prompt, verbose=False)
        )
        if not ids and self.tokenizer.bos_token_id is None:
            raise InputError("the prompt is empty")
        return list(ids or [self.tokenizer.bos_token_id])

    def render_chat(self, turns: list[dict[str, str]]) -> str:
        if not self.can_chat:
            raise InputError("this model has no chat template; send a prompt, as /v1/completions does")
        try:
            return str(self.tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True))
        except jinja2.TemplateError as error:
            raise InputError(f"the model's chat template refuses these messages: {error}") from None

    @cached_property
    def end_of_turn(self) -> int | None:
        """The special token with which the chat template closes an answer, if it has one.

        The last answer counts first: gpt-oss closes earlier ones with the token that also ends its reasoning.
        """
        last = self._token_after_answer("user", "assistant")
        return self._token_after_answer("user", "assistant", "user") if last is None else last

    def _token_after_answer(self, *roles: str) -> int | None:
        contents = {"user": "A question?", "assistant": "The answer."}
        turns = [{"role": role, "content": contents[role]} for role in roles]
        try:
            text = self.tokenizer.apply_chat_template(turns, tokenize=False)
        except Exception:  # A template is the model's own code. Requests will show what is wrong with it.
            return None
        following = text.partition(contents["assistant"])[2].lstrip()
        closers = [token for token in self.special if following.startswith(token)]
        return self.special[max(closers, key=len)] if closers else None

    def describe(self, token: int) -> dict[str, Any]:
        """A token's text, and its bytes, which may be only part of a character."""
        anchor_text, joined_text = (
            self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
            for ids in (self._anchor, [*self._anchor, token])
        )
        text = joined_text[len(anchor_text) :]
        raw = list(text.encode())
        name = self.tokenizer.convert_ids_to_tokens(token) or ""
        if "\ufffd" in text and re.fullmatch(r"<0x[0-9A-F]{2}>", name):
            raw = [int(name[3:5], 16)]
        elif "\ufffd" in text and set(name) <= _BYTES.keys():
            raw = [_BYTES[character] for character in name]
        return {"token": text, "bytes": raw}

    def _encode_fim(self, prompt: Prompt) -> list[int]:
        if not self._fim_ids:
            raise InputError(
                '"suffix" needs a tokenizer with fill-in-the-middle tokens, and this one has none',
                param="suffix",
            )
        prefix_id, suffix_id, middle_id = self._fim_ids
        start = self.tokenizer.encode("")[:1]  # The BOS token, if the tokenizer adds one.
        ids = prompt.prompt if isinstance(prompt.prompt, list) else self.encode_plain(prompt.prompt or "")
        return [*start, prefix_id, *ids, suffix_id, *self.encode_plain(prompt.suffix), middle_id]


def _chat_turn(message: Message) -> dict[str, str]:
    role = "system" if message.role == "developer" else message.role
    if role not in ("system", "user", "assistant") or message.tool_calls or message.function_call:
        raise InputError(f"tools are not served, and a role is system, user or assistant (got {role[:50]!r})")
    if message.content is None:
        raise InputError(f'a {role} message needs "content"')
    parts = message.content if isinstance(message.content, list) else [Part("text", message.content)]
    for part in parts:
        if part.type != "text":
            raise InputError(f"this model takes text, not {part.type[:50]!r} content")
        if part.text is None:
            raise InputError('a text part needs "text"')
    return {"role": role, "content": "\n".join(part.text or "" for part in parts)}
