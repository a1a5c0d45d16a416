"""A GGUF file's tokenizer: transformers' reading of it, corrected where that differs from llama.cpp's."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import tokenizers
import transformers

_LLAMA_3 = ("llama3", "llama-v3", "llama-bpe", "falcon3", "pixtral", "tekken")
"""For these, llama.cpp starts a text with BOS by default, and never splits a word that is a token."""
_KEPT_WHOLE = (gguf.TokenType.CONTROL, gguf.TokenType.USER_DEFINED)


def load(path: Path, field: Callable[[str], Any]) -> Any:
    """`field` gives a value of the file's metadata, or None."""
    read = transformers.PreTrainedTokenizerFast.from_pretrained(path.parent, gguf_file=path.name)
    if field("tokenizer.ggml.model") != "gpt2":
        return read
    tokens = field("tokenizer.ggml.tokens")
    is_llama_3 = field("tokenizer.ggml.pre") in _LLAMA_3
    definition = json.loads(read.backend_tokenizer.to_str())
    _restore_whole_tokens(definition, tokens, field("tokenizer.ggml.token_type") or [])
    definition["model"]["ignore_merges"] = is_llama_3
    definition["post_processor"] = None
    core = tokenizers.Tokenizer.from_str(json.dumps(definition))

    ids = {name: field(f"tokenizer.ggml.{name}_id") for name in ("bos_token", "eos_token")}
    adds_bos = field("tokenizer.ggml.add_bos_token")
    if ids["bos_token"] is not None and (is_llama_3 if adds_bos is None else adds_bos):
        core.post_processor = tokenizers.processors.TemplateProcessing(
            single="bos $A",
            special_tokens=[{"id": "bos", "ids": [ids["bos_token"]], "tokens": [tokens[ids["bos_token"]]]}],
        )
    named = {name: tokens[id] for name, id in ids.items() if id is not None}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, chat_template=read.chat_template, **named
    )


def _restore_whole_tokens(definition: dict[str, Any], tokens: list[str], types: list[int]) -> None:
    """Put the tokens that are never split back at their own ids, and drop those that the file does not have.

    transformers respells one with characters beyond ASCII, as DeepSeek's have, and gives it a new id.
    """
    whole = {id: tokens[id] for id, kind in enumerate(types) if kind in _KEPT_WHOLE}
    vocabulary = definition["model"]["vocab"]
    definition["model"]["vocab"] = {
        token: id for token, id in vocabulary.items() if id < len(tokens) and id not in whole
    } | {token: id for id, token in whole.items()}
    matching = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    definition["added_tokens"] = [
        {"id": id, "content": token, "special": types[id] == gguf.TokenType.CONTROL, **matching}
        for id, token in whole.items()
    ]
