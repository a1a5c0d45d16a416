"""Text generation. Requests join and leave the running batch between tokens."""

import traceback
from collections.abc import Sequence
from typing import Any

import torch

from backends.errors import InputError
from backends.huggingface import models
from backends.language.generation import few_rows
from backends.language.generation.config import GenerationConfig
from backends.language.generation.decoder import Chunk, Decoder, KVCache
from backends.language.generation.prompts import Prompt, Vocabulary, read_prompt
from backends.language.generation.sampling import Sampler, Settings
from backends.language.generation.text_stream import TextStream
from backends.language.parameters import check_ids, checked_parameters
from backends.plugins.context import Context
from backends.plugins.runner import Step, StreamingRunner

PROMPT_TOKENS_PER_STEP = 256
"""The budget for chunked prefill, so that a long prompt does not stall the other sequences' decoding."""


class Generation:
    """One request's sequence: its tokens, KV cache, sampler and output so far.

    `Generator.prepare` creates it, and only `Generator.step` advances it.
    """

    def __init__(
        self,
        prompt: Prompt,
        ids: list[int],
        settings: Settings,
        max_new_tokens: int,
        vocabulary: Vocabulary,
        config: GenerationConfig,
    ) -> None:
        self.ids = ids
        self.prompt_length = len(ids)
        self.max_new_tokens = max_new_tokens
        self.cache = KVCache(len(ids) + max_new_tokens)
        self.admitted = False
        self._settings = settings
        self._vocabulary = vocabulary
        self._sampler = Sampler(
            settings, ids, prompt.choice, config.processors(len(ids), max_new_tokens), config.warpers()
        )
        stops = [settings.stop] if isinstance(settings.stop, str) else settings.stop
        stops = [*stops, *config.stops]
        self._stream = TextStream(vocabulary.decode, [] if prompt.messages else ids, stops)
        # Special tokens have no text, so the stream would not see them.
        self._stop_tokens = {
            vocabulary.special[stop] for stop in stops if stop in vocabulary.special
        } | config.end_tokens
        if prompt.messages and vocabulary.end_of_turn is not None:
            self._stop_tokens.add(vocabulary.end_of_turn)
        self._text = ""
        self._logprobs: list[dict[str, Any]] = []
        self._sent = (0, 0)  # How many characters and logprob entries have been streamed.
        self._scores_prompt = settings.echo and settings.logprobs is not None
        if settings.echo:
            self._text = prompt.prompt if isinstance(prompt.prompt, str) else vocabulary.decode(ids)
        if self._scores_prompt:
            self._logprobs.append(vocabulary.describe(ids[0]) | {"logprob": None, "top_logprobs": None})

    @property
    def uncomputed_tokens(self) -> int:
        return len(self.ids) - self.cache.length

    def next_chunk(self, max_tokens: int) -> Chunk:
        tokens = self.ids[self.cache.length :][:max_tokens]
        if self._scores_prompt:
            logits_to_keep = len(tokens)
        elif len(tokens) == self.uncomputed_tokens:  # The next token is sampled after this chunk.
            logits_to_keep = 1
        else:
            logits_to_keep = 0
        return Chunk(tokens, self.cache, logits_to_keep)

    def advance(self, logits: torch.Tensor, context: Context) -> Step:
        """Take the logits of the chunk that just ran, and sample the next token once prefill is done."""
        next_tokens = self.ids[self.cache.length - len(logits) + 1 :]
        for row, token in zip(logits, next_tokens, strict=False):  # Only for a prompt that is being scored.
            self._record_logprobs(row, token)
        if self.uncomputed_tokens:
            return Step()
        hit_stop_token = False
        if self.max_new_tokens:
            token = self._sampler.choose(logits[-1])
            self.ids.append(token)
            hit_stop_token = token in self._stop_tokens
            if not hit_stop_token:
                self._record_logprobs(logits[-1], token)
                self._text += self._stream.add(token)
        generated = len(self.ids) - self.prompt_length
        if not (hit_stop_token or self._stream.stopped or generated >= self.max_new_tokens):
            return Step(self._next_delta())
        self._text += self._stream.end()
        context.usage |= {"input_tokens": self.prompt_length, "output_tokens": generated}
        reason = "stop" if hit_stop_token or self._stream.stopped else "length"
        output = self._output_since(0, 0) | {"finish_reason": reason}
        if self._settings.token_ids:
            new_ids = self.ids[self.prompt_length :]
            output["token_ids"] = new_ids[:-1] if hit_stop_token else new_ids
        return Step(self._next_delta(), done=True, output=output)

    def _record_logprobs(self, logits: torch.Tensor, token: int) -> None:
        """Record a token's log probability and top alternatives, before temperature, penalties and bias."""
        if self._settings.logprobs is None:
            return
        logprobs = logits.log_softmax(0).clamp(min=-9999)

        def entry(token_id: int) -> dict[str, Any]:
            return self._vocabulary.describe(token_id) | {"logprob": float(logprobs[token_id])}

        best = logprobs.topk(min(self._settings.logprobs, len(logprobs))).indices.tolist()
        self._logprobs.append(entry(token) | {"top_logprobs": [*map(entry, best)]})

    def _next_delta(self) -> dict[str, Any] | None:
        sent = self._sent
        self._sent = (len(self._text), len(self._logprobs))
        return self._output_since(*sent) if sent != self._sent else None

    def _output_since(self, characters: int, tokens: int) -> dict[str, Any]:
        logprobs = {} if self._settings.logprobs is None else {"logprobs": self._logprobs[tokens:]}
        return {"text": self._text[characters:], **logprobs}


class Generator(StreamingRunner):
    """The text-generation runner: continuous batching with chunked prefill. One worker owns it."""

    task = "text-generation"
    parameters = Settings.__struct_fields__

    def __init__(self, context: Context) -> None:
        self.model, tokenizer, self._max_model_len = models.load_causal(context)
        self.batchable = context.options["batchable"] is not False
        self._vocabulary = Vocabulary(tokenizer, len(self.model.get_input_embeddings().weight))
        few_rows.speed_up(self.model)
        self._decoder = Decoder(self.model)
        self._cache_tokens = context.options["cache_tokens"]
        self._config = GenerationConfig(
            self.model,
            tokenizer,
            vocab_size=self._vocabulary.size,
            max_length=self._max_model_len,
            max_tokens=context.options["max_tokens"],
        )
        self.facts = {
            "max_model_len": self._max_model_len,
            "modalities": ["text"],
            "packed": self._decoder.packed,
            "chat": self._vocabulary.can_chat,
        }
        if self._config.ignored:
            self.facts["warnings"] = [
                f"these keys of generation_config.json are not followed: {', '.join(self._config.ignored)}"
            ]

    def sample(self) -> Any:
        return "Hello"

    def prepare(self, item: Any, context: Context) -> Generation:
        given = {key: value for key, value in context.parameters.items() if value is not None}
        prompt = read_prompt(item)
        settings = checked_parameters(self._config.defaults | given, Settings)
        if not all(token.isascii() and token.isdigit() and len(token) < 10 for token in settings.logit_bias):
            raise InputError("the keys of logit_bias are token ids", param="logit_bias")
        check_ids([*map(int, settings.logit_bias)], self._vocabulary.size, "logit_bias")
        ids = self._vocabulary.encode(prompt)
        max_new_tokens = settings.max_tokens
        if max_new_tokens is None:
            max_new_tokens = max(1, min(context.options["max_tokens"], self._max_model_len - len(ids)))
        if len(ids) + max_new_tokens > self._max_model_len:
            raise InputError(
                f"the prompt has {len(ids)} tokens and max_tokens is {max_new_tokens}, but this model's "
                f"context holds {self._max_model_len}; shorten one of them",
                param="max_tokens" if len(ids) < self._max_model_len else None,
            )
        return Generation(prompt, ids, settings, max_new_tokens, self._vocabulary, self._config)

    def step(self, items: list[Any], contexts: list[Context]) -> list[Step | Exception]:
        chunks = self._schedule(items)
        results = dict(zip(chunks, self._run([*chunks.values()]), strict=True))
        steps: list[Step | Exception] = []
        for item, context in zip(items, contexts, strict=True):
            try:
                if isinstance(result := results.get(item), Exception):
                    raise result
                steps.append(Step() if result is None else item.advance(result, context))
            except Exception as error:
                steps.append(error)
        return steps

    def _schedule(self, items: list[Generation]) -> dict[Generation, Chunk]:
        """Choose the chunk that each sequence runs in this step.

        Sequences are admitted in order of arrival while their caches fit. Every decoding sequence runs, and
        the prefill budget goes to the shortest prompts first.
        """
        free_tokens = self._cache_tokens
        for item in items:
            if not item.admitted and item.cache.capacity > free_tokens:
                break
            item.admitted = True
            free_tokens -= item.cache.capacity
        running = [item for item in items if item.admitted]
        chunks = {}
        budget = PROMPT_TOKENS_PER_STEP
        for item in sorted(running, key=lambda item: item.uncomputed_tokens):
            if item.uncomputed_tokens == 1 or budget > 0:
                chunks[item] = item.next_chunk(max(budget, 1))
                budget -= len(chunks[item].tokens) - 1
        return chunks

    def _run(self, chunks: Sequence[Chunk]) -> Sequence[torch.Tensor | Exception]:
        """Return each chunk's logits, or its error.

        A packed pass that fails changes no cache's length, so its chunks are retried one at a time.
        """
        if self._decoder.packed or len(chunks) == 1:
            try:
                return self._decoder.run(chunks)
            except Exception as error:
                for chunk in chunks:
                    if not chunk.cache.length:  # Free a new sequence's cache for the running ones.
                        chunk.cache.layers.clear()
                if len(chunks) == 1:
                    traceback.clear_frames(error.__traceback__)
                    return [error]
        return [self._run([chunk])[0] for chunk in chunks]
