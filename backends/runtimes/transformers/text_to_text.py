"""Summarisation, translation and whatever else an encoder-decoder model makes of a text."""

import math
from typing import Any

import torch
import transformers

from backends.errors import BundleError, InputError
from backends.huggingface import models
from backends.language.parameters import as_text, checked_parameters
from backends.plugins.context import Context
from backends.plugins.options import unknown
from backends.runtimes.transformers import passes
from backends.runtimes.transformers.seq2seq import GenerationParameters, Seq2SeqItem, Seq2SeqRunner

_MAX_LENGTH = 4096  # For a model that states no limit.
# Padding is known not to change these models' answers. Others share a call only at equal lengths.
_PADDING_IS_SAFE = {"bart", "m2m_100", "marian", "mbart", "mt5", "pegasus", "t5"}
_PADDING_STEP = 128  # Wide, as decoding takes most of the time.
_MULTILINGUAL_TOKENIZERS = ("M2M100Tokenizer", "MBart50Tokenizer", "NllbTokenizer")


class _Parameters(GenerationParameters):
    task: str | None = None
    src_lang: str | None = None
    tgt_lang: str | None = None
    truncate: bool = False


class TextToText(Seq2SeqRunner):
    """Writes a text for each text, such as a summary or a translation. One worker owns it."""

    task = "text2text-generation"
    parameters = _Parameters.__struct_fields__

    def __init__(self, requested_task: str | None, context: Context) -> None:
        """`requested_task` is the name that the user gave this task, such as `summarization`."""
        model, _ = models.load("AutoModelForSeq2SeqLM", context, may_lack=("encoder.pooler.",))
        super().__init__(model, models.load_tokenizer(context), context)
        encoder = model.encoder if isinstance(model, transformers.EncoderDecoderModel) else model
        limit = models.text_limit(encoder, context.options["max_length"] or self.tokenizer.model_max_length)
        self._limit = limit if limit < models.UNLIMITED else _MAX_LENGTH
        self.batchable = self.batchable and self.tokenizer.pad_token_id is not None
        pads_safely = model.config.model_type in _PADDING_IS_SAFE and self.tokenizer.padding_side == "right"
        self._bucket_size = _PADDING_STEP if pads_safely else 1
        self._tasks: dict[str, dict[str, Any]] = getattr(model.config, "task_specific_params", None) or {}
        self._default_task = _default_task(requested_task, [*self._tasks])
        self._languages = _language_tokens(self.tokenizer)
        self._own_language = getattr(self.tokenizer, "src_lang", None)
        self.facts = {"max_model_len": self._limit, "modalities": ["text"], "tasks": [*self._tasks]}
        if self._languages:
            self.sample_parameters["tgt_lang"] = next(iter(self._languages))
            self.facts = {**self.facts, "languages": [*self._languages]}

    def sample(self) -> str:
        return "Hello."

    def prepare(self, item: Any, context: Context) -> Seq2SeqItem:
        text = as_text(item)
        given = checked_parameters(context.parameters, _Parameters)
        if not text.strip():
            raise InputError("the text is empty")
        prefix, defaults = self._task_settings(given.task or self._default_task)
        settings = self._settings(given, defaults | self._choose_languages(given))
        row = self.tokenizer(prefix + text, verbose=False)
        if passes.needs_cutting(len(row["input_ids"]), self._limit, given.truncate, context):
            row = self.tokenizer(prefix + text, truncation=True, max_length=self._limit)
        ids = row["input_ids"]
        context.usage["input_tokens"] = len(ids)
        inputs = {"input_ids": ids, "attention_mask": [1] * len(ids)}
        bucket = math.ceil(len(ids) / self._bucket_size)
        return Seq2SeqItem(inputs=inputs, tokens=len(ids), bucket=bucket, settings=settings, seed=given.seed)

    def _task_settings(self, task: str | None) -> tuple[str, dict[str, Any]]:
        """The prefix and the generation settings that config.json has for a task."""
        if task is not None and task not in self._tasks:
            raise InputError(unknown("parameters.task", task, self._tasks), param="task")
        own = self._tasks[task] if task else {}
        prefix = own.get("prefix", getattr(self.model.config, "prefix", None)) or ""
        if prefix.isspace():  # BART's is a space, which changes its text from what plain `generate` gives.
            prefix = ""
        return prefix, {name: value for name, value in own.items() if hasattr(self._config, name)}

    def _choose_languages(self, given: _Parameters) -> dict[str, Any]:
        """Set a multilingual tokenizer to the source language. Return the settings for the target."""
        for name, language in {"src_lang": given.src_lang, "tgt_lang": given.tgt_lang}.items():
            if language is not None and not self._languages:
                raise InputError(f"{name} is for M2M100, NLLB and mBART-50 models; leave it out", param=name)
            if language is not None and language not in self._languages:
                raise InputError(unknown(name, language, self._languages), param=name)
        if not self._languages:
            return {}
        self.tokenizer.src_lang = given.src_lang or self._own_language
        if given.tgt_lang is not None:
            return {"forced_bos_token_id": self._languages[given.tgt_lang]}
        if self._config.forced_bos_token_id is None:
            raise InputError(
                f'this model writes many languages; name one in tgt_lang, such as "{self._own_language}"',
                param="tgt_lang",
            )
        return {}

    def _batch(self, inputs: list[passes.Row]) -> dict[str, torch.Tensor]:
        return passes.as_batch(inputs, self.tokenizer)


def _default_task(requested: str | None, offered: list[str]) -> str | None:
    """Which of config.json's tasks a request gets if it names none."""
    if requested in offered:
        return requested
    if not (requested and requested.startswith("translation")):
        return None
    pairs = [task for task in offered if task.startswith("translation")]
    if requested == "translation" and len(pairs) <= 1:
        return pairs[0] if pairs else None
    raise BundleError(
        f'config.json does not say how this model does "{requested}"; set `task` to '
        + (f"one of {', '.join(pairs)}" if pairs else "translation")
    )


def _language_tokens(tokenizer: Any) -> dict[str, int]:
    """A multilingual tokenizer's language codes, with their tokens' ids. Empty for any other."""
    if not type(tokenizer).__name__.startswith(_MULTILINGUAL_TOKENIZERS):
        return {}
    if codes := getattr(tokenizer, "lang_code_to_id", None):
        return dict(codes)
    added = tokenizer.get_added_vocab()  # NLLB's codes, such as eng_Latn, are its only words among these.
    return {token: index for token, index in added.items() if token.isidentifier()}
