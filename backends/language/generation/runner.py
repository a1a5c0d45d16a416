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
"""A long prompt is read in parts, so that the other sequences keep moving."""


class Generation:
    """One sequence on its way."""

    def __init__(
        self,
        prompt: Prompt,
        ids: list[int],
        settings: Settings,
        limit: int,
        words: Vocabulary,
        config: GenerationConfig,
    ) -> None:
        self.ids, self.prompt_length, self.limit = ids, len(ids), limit
        self.memory = KVCache(len(ids) + limit)
        self.admitted = False
        self._settings, self._words = settings, words
        self._sampler = Sampler(settings, ids, prompt.choice, config.rules(len(ids), limit), config.cutoffs())
        stops = [settings.stop] if isinstance(settings.stop, str) else settings.stop
        stops = [*stops, *config.stops]
        self._stream = TextStream(words.decode, [] if prompt.messages else ids, stops)
        # Special tokens have no text, so the stream would not see them.
        self._stop_tokens = {
            words.special[stop] for stop in stops if stop in words.special
        } | config.end_tokens
        if prompt.messages and words.end_of_turn is not None:
            self._stop_tokens.add(words.end_of_turn)
        self._text, self._logprobs = "", list[dict[str, Any]]()
        self._sent = (0, 0)
        self._scores_prompt = settings.echo and settings.logprobs is not None
        if settings.echo:
            self._text = prompt.prompt if isinstance(prompt.prompt, str) else words.decode(ids)
        if self._scores_prompt:
            self._logprobs.append(words.describe(ids[0]) | {"logprob": None, "top_logprobs": None})

    @property
    def unread(self) -> int:
        return len(self.ids) - self.memory.length

    def span(self, most: int) -> Chunk:
        tokens = self.ids[self.memory.length :][:most]
        return Chunk(
            tokens, self.memory, len(tokens) if self._scores_prompt else int(len(tokens) == self.unread)
        )

    def advance(self, logits: torch.Tensor, context: Context) -> Step:
        """Take the logits of the span that was just read."""
        following = self.ids[self.memory.length - len(logits) + 1 :]
        for row, token in zip(logits, following, strict=False):  # Only for a prompt that is being scored.
            self._note(row, token)
        if self.unread:
            return Step()
        ended = False
        if self.limit:
            self.ids.append(token := self._sampler.choose(logits[-1]))
            if not (ended := token in self._stop_tokens):
                self._note(logits[-1], token)
                self._text += self._stream.add(token)
        made = len(self.ids) - self.prompt_length
        if not (ended or self._stream.stopped or made >= self.limit):
            return Step(self._piece())
        self._text += self._stream.end()
        context.usage |= {"input_tokens": self.prompt_length, "output_tokens": made}
        reason = "stop" if ended or self._stream.stopped else "length"
        output = self._since(0, 0) | {"finish_reason": reason}
        if self._settings.token_ids:
            output["token_ids"] = self.ids[self.prompt_length : len(self.ids) - ended]
        return Step(self._piece(), done=True, output=output)

    def _note(self, logits: torch.Tensor, token: int) -> None:
        """Log probabilities are the model's own: before temperature, penalties and bias."""
        if self._settings.logprobs is None:
            return
        logprobs = logits.log_softmax(0).clamp(min=-9999)

        def entry(id: int) -> dict[str, Any]:
            return self._words.describe(id) | {"logprob": float(logprobs[id])}

        best = logprobs.topk(min(self._settings.logprobs, len(logprobs))).indices.tolist()
        self._logprobs.append(entry(token) | {"top_logprobs": [*map(entry, best)]})

    def _piece(self) -> dict[str, Any] | None:
        sent, self._sent = self._sent, (len(self._text), len(self._logprobs))
        return self._since(*sent) if sent != self._sent else None

    def _since(self, characters: int, tokens: int) -> dict[str, Any]:
        logprobs = {} if self._settings.logprobs is None else {"logprobs": self._logprobs[tokens:]}
        return {"text": self._text[characters:], **logprobs}


class Generator(StreamingRunner):
    task = "text-generation"
    parameters = Settings.__struct_fields__

    def __init__(self, context: Context) -> None:
        self.model, tokenizer, self._length = models.load_causal(context)
        self.batchable = context.options["batchable"] is not False
        self._words = Vocabulary(tokenizer, len(self.model.get_input_embeddings().weight))
        few_rows.speed_up(self.model)
        self._decoder = Decoder(self.model)
        self._room = context.options["cache_tokens"]
        self._config = GenerationConfig(
            self.model,
            tokenizer,
            vocab_size=self._words.size,
            max_length=self._length,
            max_tokens=context.options["max_tokens"],
        )
        self.facts = {
            "max_model_len": self._length,
            "modalities": ["text"],
            "packed": self._decoder.packed,
            "chat": self._words.can_chat,
        }
        if self._config.ignored:
            self.facts["warnings"] = [
                f"these keys of generation_config.json are not followed: {', '.join(self._config.ignored)}"
            ]

    def sample(self) -> Any:
        return "Hello"

    def prepare(self, item: Any, context: Context) -> Generation:
        given = {key: value for key, value in context.parameters.items() if value is not None}
        prompt, settings = read_prompt(item), checked_parameters(self._config.defaults | given, Settings)
        if not all(token.isascii() and token.isdigit() and len(token) < 10 for token in settings.logit_bias):
            raise InputError("the keys of logit_bias are token ids", param="logit_bias")
        check_ids([*map(int, settings.logit_bias)], self._words.size, "logit_bias")
        ids, limit = self._words.encode(prompt), settings.max_tokens
        if limit is None:
            limit = max(1, min(context.options["max_tokens"], self._length - len(ids)))
        if len(ids) + limit > self._length:
            raise InputError(
                f"the prompt has {len(ids)} tokens and max_tokens is {limit}, but this model's context holds "
                f"{self._length}; shorten one of them",
                param="max_tokens" if len(ids) < self._length else None,
            )
        return Generation(prompt, ids, settings, limit, self._words, self._config)

    def step(self, items: list[Any], contexts: list[Context]) -> list[Step | Exception]:
        spans = self._plan(items)
        results = dict(zip(spans, self._run([*spans.values()]), strict=True))
        steps: list[Step | Exception] = []
        for item, context in zip(items, contexts, strict=True):
            try:
                if isinstance(result := results.get(item), Exception):
                    raise result
                steps.append(Step() if result is None else item.advance(result, context))
            except Exception as error:
                steps.append(error)
        return steps

    def _plan(self, items: list[Generation]) -> dict[Generation, Chunk]:
        """Admit in order of arrival while the cache has room. Short prompts are read before long ones."""
        room = self._room
        for item in items:
            if not item.admitted and item.memory.capacity > room:
                break
            item.admitted, room = True, room - item.memory.capacity
        spans, budget = {}, PROMPT_TOKENS_PER_STEP
        for item in sorted((each for each in items if each.admitted), key=lambda each: each.unread):
            if item.unread == 1 or budget > 0:
                spans[item] = item.span(max(budget, 1))
                budget -= len(spans[item].tokens) - 1
        return spans

    def _run(self, spans: Sequence[Chunk]) -> Sequence[torch.Tensor | Exception]:
        """A packed pass that fails changes no memory's length, so its spans can be tried again alone."""
        if self._decoder.packed or len(spans) == 1:
            try:
                return self._decoder.run(spans)
            except Exception as error:
                for span in spans:
                    if not span.memory.length:  # A newcomer's cache must not take the others' room.
                        span.memory.layers.clear()
                if len(spans) == 1:
                    traceback.clear_frames(error.__traceback__)
                    return [error]
        return [self._run([span])[0] for span in spans]
