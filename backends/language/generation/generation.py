"""One request's progress, from its prompt to its finished text."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from backends.language.generation.config import GenerationConfig
from backends.language.generation.decoder import Chunk, Decoder
from backends.language.generation.kv_cache import KVCache
from backends.language.generation.logprobs import TokenLogprob
from backends.language.generation.prompts import Prompt, Vocabulary
from backends.language.generation.sampling import SamplingState, Settings
from backends.language.generation.text_stream import TextStream
from backends.plugins.context import Context
from backends.plugins.runner import Step


class Generation:
    """One request's sequence: its tokens, KV cache, sampling state and output so far.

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
        self.cache = KVCache(max_length=len(ids) + max_new_tokens)
        self.admitted = False
        self._cached_tokens = 0
        self._settings = settings
        self._vocabulary = vocabulary
        self.sampling = SamplingState(
            settings, ids, prompt.choice, partial(config.processors, len(ids), max_new_tokens)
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
        self._may_reuse = not self._scores_prompt
        if settings.echo:
            self._text = prompt.prompt if isinstance(prompt.prompt, str) else vocabulary.decode(ids)
        if self._scores_prompt:
            self._logprobs.append(vocabulary.describe(ids[0]) | {"logprob": None, "top_logprobs": None})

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

    def next_chunk(self, max_tokens: int) -> Chunk:
        tokens = self.ids[self.cache.length :][:max_tokens]
        if self._scores_prompt:
            logits_to_keep = len(tokens)
        elif len(tokens) == self.uncomputed_tokens:  # The next token is sampled after this chunk.
            logits_to_keep = 1
        else:
            logits_to_keep = 0
        return Chunk(tokens, self.cache, logits_to_keep)

    @property
    def needs_token(self) -> bool:
        """Whether a token is to be sampled from the last logits of the chunk that has just run."""
        return not self.uncomputed_tokens and self.max_new_tokens > 0

    def tokens_to_score(self, rows: int, sampled: int | None) -> list[int]:
        """The tokens whose log probabilities are wanted from the last chunk's `rows` logits, in order."""
        if self._settings.logprobs is None:
            return []
        # Empty unless the prompt is being scored.
        in_prompt = self.ids[self.cache.length - rows + 1 :][:rows]
        return in_prompt if sampled is None or sampled in self._stop_tokens else [*in_prompt, sampled]

    def advance(self, token: int | None, scores: Sequence[TokenLogprob], context: Context) -> Step:
        """Take what came of the chunk that has just run: the token if one was needed, and the scores."""
        self._logprobs += map(self._describe, scores)
        if self.uncomputed_tokens:
            return Step()
        hit_stop_token = token in self._stop_tokens
        if token is not None:
            self.ids.append(token)
            self.sampling.add(token)
            if not hit_stop_token:
                self._text += self._stream.add(token)
        generated = len(self.ids) - self.prompt_length
        if not (hit_stop_token or self._stream.stopped or generated >= self.max_new_tokens):
            return Step(self._next_delta())
        self._text += self._stream.end()
        context.usage |= {"input_tokens": self.prompt_length, "output_tokens": generated}
        if self._cached_tokens:
            context.usage["cached_tokens"] = self._cached_tokens
        reason = "stop" if hit_stop_token or self._stream.stopped else "length"
        output = self._output_since(0, 0) | {"finish_reason": reason}
        if self._settings.token_ids:
            new_ids = self.ids[self.prompt_length :]
            output["token_ids"] = new_ids[:-1] if hit_stop_token else new_ids
        return Step(self._next_delta(), done=True, output=output)

    def _describe(self, score: TokenLogprob) -> dict[str, Any]:
        def entry(token: int, logprob: float) -> dict[str, Any]:
            return self._vocabulary.describe(token) | {"logprob": logprob}

        likeliest = [entry(*alternative) for alternative in score.likeliest[: self._settings.logprobs]]
        return entry(score.token, score.logprob) | {"top_logprobs": likeliest}

    def _next_delta(self) -> dict[str, Any] | None:
        sent = self._sent
        self._sent = (len(self._text), len(self._logprobs))
        return self._output_since(*sent) if sent != self._sent else None

    def _output_since(self, characters: int, tokens: int) -> dict[str, Any]:
        logprobs = {} if self._settings.logprobs is None else {"logprobs": self._logprobs[tokens:]}
        return {"text": self._text[characters:], **logprobs}
