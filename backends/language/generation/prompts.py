"""A causal model's tokenizer: requests into tokens, and tokens into what a caller reads."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Annotated, Any

from msgspec import Meta, Struct

from backends.errors import InputError
from backends.language.generation.chat.messages import Message
from backends.language.generation.decoder import PromptPictures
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


class Prompt(Struct, forbid_unknown_fields=True):
    prompt: str | list[int] | None = None
    suffix: str = ""
    messages: Annotated[list[Message], Meta(min_length=1)] | None = None
    choice: int = 0
    """The index among a prompt's completions, so that they differ under one seed."""


@dataclass(frozen=True)
class TokenizedPrompt:
    ids: list[int]
    pictures: PromptPictures | None = None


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
    """A causal model's tokenizer, with its special tokens. The model's runner owns it."""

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
        self._special_names = {id: name for name, id in self.special.items()}
        # Decoded ahead of a single token, which would otherwise lose its leading space.
        self._anchor = self.encode_plain("a")[-1:]

    def encode_plain(self, text: str) -> list[int]:
        """Tokenize without adding special tokens."""
        return list(self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    def decode(self, ids: list[int], keep: Collection[str] = ()) -> str:
        """Special tokens have no text, except those named in `keep`."""
        if keep:
            ids = [id for id in ids if id not in self._special_names or self._special_names[id] in keep]
        return str(
            self.tokenizer.decode(ids, skip_special_tokens=not keep, clean_up_tokenization_spaces=False)
        )

    def encode(self, prompt: Prompt) -> list[int]:
        """For a prompt that is not a conversation."""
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
