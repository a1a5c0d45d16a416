"""Text generation. Requests join and leave the running batch between tokens."""

import traceback
from collections.abc import Collection, Mapping, Sequence
from itertools import islice
from typing import Any

import torch

from backends.huggingface import models
from backends.language.generation import logprobs, sampling
from backends.language.generation.config import GenerationConfig
from backends.language.generation.decoder import Chunk
from backends.language.generation.engines import Engine
from backends.language.generation.generation import Generation
from backends.language.generation.requests import PARAMETERS, RequestReader
from backends.plugins.context import Context
from backends.plugins.runner import Step, StreamingRunner

PROMPT_TOKENS_PER_STEP = 256
"""The budget for chunked prefill, so that a long prompt does not stall the other sequences' decoding."""

_Choice = tuple[int | None, list[logprobs.TokenLogprob]]
"""A sequence's next token, if it needs one, and the log probabilities that it asked for."""


class Generator(StreamingRunner):
    """The text-generation runner: continuous batching with chunked prefill. One worker owns it."""

    task = "text-generation"
    takes_tensors = False
    parameters = PARAMETERS

    def __init__(self, engine: Engine, context: Context) -> None:
        self.model = engine.model
        self.batchable = context.options["batchable"] is not False
        self._decoder = engine.decoder
        self._cache_tokens = context.options["cache_tokens"]
        self._running: list[Generation] = []
        """The sequences that hold a part of the cache."""
        config = GenerationConfig(
            engine.generation_config,
            engine.tokenizer,
            vocab_size=engine.vocab_size,
            max_length=engine.max_length,
            max_tokens=context.options["max_tokens"],
        )
        self._warpers = config.warpers()
        self._requests = RequestReader(engine, config)
        template = self._requests.template
        self.facts = {
            "max_model_len": engine.max_length,
            "modalities": ["text", "image"] if template.takes_pictures else ["text"],
            "packed": engine.decoder.packed,
            "chat": template.exists,
            "capabilities": ["response_format", "tools"],
            **engine.facts,
        }
        if template.exists:
            self.facts["tool_format"] = template.tool_format
        if config.ignored:
            self.facts["warnings"] = [
                f"these keys of generation_config.json are not followed: {', '.join(config.ignored)}"
            ]

    def sample(self) -> Any:
        return "Hello"

    def prepare(self, item: Any, context: Context) -> Generation:
        return self._requests.read(item, context)

    def step(self, items: list[Any], contexts: list[Context]) -> list[Step | Exception]:
        self._release(set(self._running) - set(items))  # They were cancelled.
        chunks = self._schedule(items)
        prefilling_pictures = [
            context
            for item, context in zip(items, contexts, strict=True)
            if item in chunks and chunks[item].pictures and item.cache.length < item.prompt_length
        ]
        with models.reporting_progress(self.model, prefilling_pictures):
            ran = dict(zip(chunks, self._run([*chunks.values()]), strict=True))
        logits = {item: rows for item, rows in ran.items() if not isinstance(rows, Exception)}
        errors = {item: error for item, error in ran.items() if isinstance(error, Exception)}
        results = errors | self._choose(logits)
        steps: list[Step | Exception] = []
        for item, context in zip(items, contexts, strict=True):
            try:
                if isinstance(result := results.get(item), Exception):
                    raise result
                steps.append(Step() if result is None else item.advance(*result, context))
            except Exception as error:
                steps.append(error)
        ends = [*zip(items, steps, strict=True)]
        # A failed sequence's keys and values may be NaN.
        self._release([item for item, step in ends if isinstance(step, Exception)], reusable=False)
        self._release([item for item, step in ends if isinstance(step, Step) and step.done])
        return steps

    def _release(self, items: Collection[Generation], *, reusable: bool = True) -> None:
        for item in items:
            self._decoder.release(item.cache, reusable=reusable)
        self._running = [item for item in self._running if item not in items]

    def _schedule(self, items: list[Generation]) -> dict[Generation, Chunk]:
        """Choose the chunk that each sequence runs in this step.

        Sequences are admitted in order of arrival while their caches fit. Every decoding sequence runs, and
        the prefill budget goes to the shortest prompts first.
        """
        free_tokens = self._cache_tokens
        for item in items:
            if not item.admitted and item.cache.max_length > free_tokens:
                break
            item.admitted = True
            free_tokens -= item.cache.max_length
        self._running = [item for item in items if item.admitted]
        for item in self._running:
            item.skip_cached(self._decoder)
        chunks = {}
        budget = PROMPT_TOKENS_PER_STEP
        for item in sorted(self._running, key=lambda item: item.uncomputed_tokens):
            if item.uncomputed_tokens == 1 or budget > 0:
                chunks[item] = item.next_chunk(max(budget, 1), self._decoder)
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
                if len(chunks) == 1:
                    traceback.clear_frames(error.__traceback__)
                    return [error]
        return [self._run([chunk])[0] for chunk in chunks]

    def _choose(self, logits: Mapping[Generation, torch.Tensor]) -> dict[Generation, _Choice | Exception]:
        """Sample and score for all the sequences together, or if that fails, for each alone."""
        try:
            with torch.inference_mode():
                return self._choose_together(logits)
        except Exception as error:
            if len(logits) == 1:
                traceback.clear_frames(error.__traceback__)
                return dict.fromkeys(logits, error)
        return {item: self._choose({item: rows})[item] for item, rows in logits.items()}

    def _choose_together(
        self, logits: Mapping[Generation, torch.Tensor]
    ) -> dict[Generation, _Choice | Exception]:
        tokens: dict[Generation, int | None] = {}
        if ready := [item for item in logits if item.needs_token]:
            last_rows = torch.stack([logits[item][-1] for item in ready])
            chosen = sampling.choose(last_rows, [item.sampling for item in ready], self._warpers)
            tokens = dict(zip(ready, chosen, strict=True))
        wanted = {item: item.tokens_to_score(len(rows), tokens.get(item)) for item, rows in logits.items()}
        scores = iter(_scored(logits, wanted))
        choices: dict[Generation, _Choice | Exception] = {}
        for item, to_score in wanted.items():
            choices[item] = (tokens.get(item), [*islice(scores, len(to_score))])
            if item.needs_token and tokens[item] is None and not item.restart_without_reuse(self._decoder):
                choices[item] = FloatingPointError("the model's logits are NaN; try another options.dtype")
        return choices


def _scored(
    logits: Mapping[Generation, torch.Tensor], wanted: Mapping[Generation, list[int]]
) -> list[logprobs.TokenLogprob]:
    """Score each sequence's wanted tokens by the first rows of its logits, and return all in order."""
    wanted = {item: tokens for item, tokens in wanted.items() if tokens}
    if not wanted:
        return []
    return logprobs.score(
        torch.cat([logits[item][: len(tokens)] for item, tokens in wanted.items()]),
        [token for tokens in wanted.values() for token in tokens],
        alternatives=max(item.sampling.settings.logprobs or 0 for item in wanted),
    )
