"""One request's progress, from its prompt to its finished text."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from backends.language.generation.config import GenerationConfig
from backends.language.generation.decoder import Chunk, Decoder
from backends.language.generation.kv_cache import KVCache
from backends.language.generation.logprobs import TokenLogprob
from backends.language.generation.output_parsers import OutputParser
from backends.language.generation.prompts import Prompt, TokenizedPrompt, Vocabulary
from backends.language.generation.sampling import SamplingState, Settings
from backends.plugins.context import Context
from backends.plugins.runner import Step


@dataclass(frozen=True)
class StopConditions:
    max_tokens: int
    strings: Sequence[str]
    tokens: Collection[int]


@dataclass(frozen=True)
class _Lengths:
    """The length of each part of an output."""

    text: int = 0
    reasoning: int = 0
    logprobs: int = 0
    arguments: list[int] = field(default_factory=list)


class Generation:
    """One request's sequence: its tokens, KV cache, sampling state and output so far.

    `RequestReader` creates it, and only `Generator.step` advances it.
    """

    def __init__(
        self,
        prompt: Prompt,
        tokenized: TokenizedPrompt,
        settings: Settings,
        stops: StopConditions,
        parser: OutputParser,
        vocabulary: Vocabulary,
        config: GenerationConfig,
    ) -> None:
        ids = tokenized.ids
        self.ids = tokenized.pictures.decoder_ids(ids) if tokenized.pictures else ids
        """As the decoder takes them."""
        self.prompt_length = len(ids)
        self.cache = KVCache(max_length=len(ids) + stops.max_tokens)
        self.admitted = False
        processors = partial(config.processors, len(ids), stops.max_tokens)
        self.sampling = SamplingState(
            settings, ids, prompt.choice, processors, stops.tokens, lambda: parser.constraint
        )
        self._pictures = tokenized.pictures
        self._cached_tokens = 0
        self._settings = settings
        self._stops = stops
        self._parser = parser
        self._vocabulary = vocabulary
        self._echoed = ""
        self._logprobs: list[dict[str, Any]] = []
        self._sent = _Lengths()
        self._scores_prompt = settings.echo and settings.logprobs is not None
        self._may_reuse = not self._scores_prompt
        if settings.echo:
            self._echoed = prompt.prompt if isinstance(prompt.prompt, str) else vocabulary.decode(ids)
        if self._scores_prompt:
            self._logprobs.append(vocabulary.describe(ids[0]) | {"logprob": None, "top_logprobs": None})

    @property
    def nbytes(self) -> int:
        """What its pictures take, which counts against the worker's `BATCH_BUDGET`."""
        return self._pictures.nbytes if self._pictures else 0

    @property
    def uncomputed_tokens(self) -> int:
        return len(self.ids) - self.cache.length

    def skip_cached(self, decoder: Decoder) -> None:
        """Take what other sequences have computed of the prompt. Its last token must run, to give logits."""
        if self.uncomputed_tokens > 1 and self._may_reuse:
            before = self.cache.length
            decoder.reuse_prefix(self.cache, self.ids[:-1])
            self._cached_tokens += self.cache.length - before

    def restart_without_reuse(self, decoder: Decoder) -> bool:
        """After NaN, which may be another sequence's: compute all again. False if nothing was reused."""
        if not self._cached_tokens:
            return False
        decoder.release(self.cache, reusable=False)
        self._cached_tokens = 0
        self._may_reuse = False
        return True

    def next_chunk(self, max_tokens: int, decoder: Decoder) -> Chunk:
        tokens = self.ids[self.cache.length :]
        if decoder.splits_prompts and (decoder.packed or not self._pictures):
            tokens = tokens[:max_tokens]
        if self._scores_prompt:
            logits_to_keep = len(tokens)
        elif len(tokens) == self.uncomputed_tokens:  # The next token is sampled after this chunk.
            logits_to_keep = 1
        else:
            logits_to_keep = 0
        return Chunk(tokens, self.cache, logits_to_keep, self._pictures)

    @property
    def needs_token(self) -> bool:
        """Whether a token is to be sampled from the last logits of the chunk that has just run."""
        return not self.uncomputed_tokens and self._stops.max_tokens > 0

    def tokens_to_score(self, rows: int, sampled: int | None) -> list[int]:
        """The tokens whose log probabilities are wanted from the last chunk's `rows` logits, in order."""
        if self._settings.logprobs is None:
            return []
        # Empty unless the prompt is being scored.
        in_prompt = self.sampling.tokens[self.cache.length - rows + 1 :][:rows]
        return in_prompt if sampled is None or self._is_stop_token(sampled) else [*in_prompt, sampled]

    def advance(self, token: int | None, scores: Sequence[TokenLogprob], context: Context) -> Step:
        """Take what came of the chunk that has just run: the token if one was needed, and the scores."""
        self._logprobs += map(self._describe, scores)
        if self.uncomputed_tokens:
            return Step()
        generated = len(self.ids) - self.prompt_length
        hit_stop_token = token is not None and self._is_stop_token(token)
        if token is not None:
            if generated == self._settings.min_tokens:
                self._parser.stop_at(self._stops.strings)
            generated += 1
            self.ids.append(token)
            self.sampling.add(token)
            if not hit_stop_token or self._parser.constraint:
                self._parser.add(token)
        if not (hit_stop_token or self._parser.is_done or generated >= self._stops.max_tokens):
            return Step(self._next_delta())
        self._parser.end()
        context.usage |= {"input_tokens": self.prompt_length, "output_tokens": generated}
        if self._cached_tokens:
            context.usage["cached_tokens"] = self._cached_tokens
        return Step(self._next_delta(), done=True, output=self._output(hit_stop_token=hit_stop_token))

    def _is_stop_token(self, token: int) -> bool:
        constraint = self._parser.constraint
        return token in (constraint.end_tokens if constraint else self._stops.tokens)

    def _output(self, *, hit_stop_token: bool) -> dict[str, Any]:
        output = self._output_since(_Lengths())
        if not (hit_stop_token or self._parser.is_done):
            output["finish_reason"] = "length"
        else:
            output["finish_reason"] = "tool_calls" if self._parser.tool_calls else "stop"
        if self._settings.token_ids:
            new_ids = self.ids[self.prompt_length :]
            output["token_ids"] = new_ids[:-1] if hit_stop_token else new_ids
        return output

    def _describe(self, score: TokenLogprob) -> dict[str, Any]:
        def entry(token: int, logprob: float) -> dict[str, Any]:
            return self._vocabulary.describe(token) | {"logprob": logprob}

        likeliest = [entry(*alternative) for alternative in score.likeliest[: self._settings.logprobs]]
        return entry(score.token, score.logprob) | {"top_logprobs": likeliest}

    def _next_delta(self) -> dict[str, Any] | None:
        parser = self._parser
        sent = self._sent
        self._sent = _Lengths(
            text=len(self._echoed) + len(parser.text),
            reasoning=len(parser.reasoning),
            logprobs=len(self._logprobs),
            arguments=[len(call.arguments) for call in parser.tool_calls],
        )
        return self._output_since(sent) if sent != self._sent else None

    def _output_since(self, sent: _Lengths) -> dict[str, Any]:
        output: dict[str, Any] = {"text": (self._echoed + self._parser.text)[sent.text :]}
        if reasoning := self._parser.reasoning[sent.reasoning :]:
            output["reasoning_content"] = reasoning
        if calls := self._calls_since(sent.arguments):
            output["tool_calls"] = calls
        if self._settings.logprobs is not None:
            output["logprobs"] = self._logprobs[sent.logprobs :]
        return output

    def _calls_since(self, sent: list[int]) -> list[dict[str, Any]]:
        """A call's name comes once, and its arguments in pieces."""
        calls = []
        for index, (name, arguments) in enumerate(self._parser.tool_calls):
            if index >= len(sent):
                calls.append({"index": index, "name": name, "arguments": arguments})
            elif len(arguments) > sent[index]:
                calls.append({"index": index, "arguments": arguments[sent[index] :]})
        return calls
