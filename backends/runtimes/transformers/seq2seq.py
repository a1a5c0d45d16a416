"""Write a text for each input with the model's own `generate`, beam search included."""

from abc import abstractmethod
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import torch
from msgspec import Meta, Struct

from backends.errors import InputError
from backends.huggingface import models
from backends.plugins.context import Context
from backends.plugins.runner import Step, StreamingRunner

_MAX_BEAMS = 8  # Unless the model's own setting is higher.
_MIN_TEMPERATURE = 1e-5
_TOKENS_PER_CALL = 8192  # Every beam keeps keys and values for its whole input.
_PASSED_ON = ("num_beams", "top_p", "repetition_penalty", "length_penalty", "no_repeat_ngram_size")


class GenerationParameters(Struct):
    """None leaves a setting to the model."""

    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    min_tokens: Annotated[int, Meta(ge=0)] | None = None
    num_beams: Annotated[int, Meta(ge=1)] | None = None
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    seed: Annotated[int, Meta(ge=0, le=2**63 - 1)] | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    length_penalty: Annotated[float, Meta(ge=-10, le=10)] | None = None
    no_repeat_ngram_size: Annotated[int, Meta(ge=0, le=100)] | None = None


@dataclass(kw_only=True, eq=False)
class Seq2SeqItem:
    """One item, ready for `generate`."""

    inputs: Any
    tokens: int
    """About how many positions the decoder attends to."""
    bucket: Hashable
    """Only inputs with the same may be run together."""
    settings: dict[str, Any]
    seed: int | None

    def can_join(self, other: "Seq2SeqItem") -> bool:
        is_seeded = self.seed is not None or other.seed is not None  # Batch mates would use up its numbers.
        return not is_seeded and (self.bucket, self.settings) == (other.bucket, other.settings)


class Seq2SeqRunner(StreamingRunner):
    """Each step finishes the oldest item, and those that can share its call. One worker owns it."""

    def __init__(self, model: Any, tokenizer: Any, context: Context) -> None:
        models.avoid_cudnn_attention()
        self.model = model
        self.tokenizer = tokenizer
        self.batchable = context.options["batchable"] is not False
        self._config = model.generation_config
        self._end_tokens = self._config.eos_token_id
        decoder = getattr(model, "decoder", None)
        positions = getattr(model.config, "max_decoder_position_embeddings", None) or models.context_length(
            decoder if hasattr(decoder, "config") else model
        )
        self._max_tokens = min(context.options["max_tokens"], (positions or models.UNLIMITED) - 1)
        self.sample_parameters: dict[str, Any] = {
            "temperature": 0,
            "min_tokens": 0,  # Or a summariser would warn that its own minimum cannot be met.
            "max_tokens": min(2, self._max_tokens),
        }

    @abstractmethod
    def _batch(self, inputs: list[Any]) -> Mapping[str, torch.Tensor]:
        """Join some items' inputs, as arguments for `generate`."""

    def _settings(self, given: GenerationParameters, defaults: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments for `generate`: the request's, else `defaults`, else the generation config's."""

        def own(name: str) -> Any:
            return defaults.get(name, getattr(self._config, name))

        if (given.max_tokens or 0) > self._max_tokens:
            message = f"max_tokens may be up to {self._max_tokens}, by this model and its options.max_tokens"
            raise InputError(message, param="max_tokens")
        if (given.num_beams or 0) > (max_beams := max(_MAX_BEAMS, own("num_beams") or 1)):
            raise InputError(f"num_beams may be up to {max_beams}", param="num_beams")
        # A `max_length` counts the token that the decoder starts with.
        own_limit = own("max_new_tokens") or (own("max_length") or models.UNLIMITED) - 1
        max_tokens = given.max_tokens or min(own_limit, self._max_tokens)
        settings = {**defaults, "num_beams": own("num_beams") or 1}
        settings |= {"max_new_tokens": max_tokens, "max_length": None}
        settings |= {"num_return_sequences": 1, "return_dict_in_generate": False}
        settings["use_cache"] = True  # Training often leaves it off, which only costs time.
        settings |= {name: getattr(given, name) for name in _PASSED_ON if getattr(given, name) is not None}
        if given.min_tokens is not None:
            if given.min_tokens > max_tokens:
                raise InputError(f"min_tokens is above max_tokens, which is {max_tokens}", param="min_tokens")
            settings |= {"min_new_tokens": given.min_tokens, "min_length": None}
        if given.temperature is not None:
            settings["do_sample"] = given.temperature >= _MIN_TEMPERATURE
            if settings["do_sample"]:
                settings["temperature"] = given.temperature
        return settings

    def step(self, items: list[Seq2SeqItem], contexts: list[Context]) -> list[Step]:
        chosen = self._next_items(items)
        # The others are sure to get their turn, so the wait is not held against them.
        with models.reporting_progress(self.model, contexts):
            sequences = dict(zip(chosen, self._generate(chosen), strict=True))
        return [
            Step(done=True, output=self._answer(item, sequences[item], context))
            if item in sequences
            else Step()
            for item, context in zip(items, contexts, strict=True)
        ]

    def _next_items(self, items: list[Seq2SeqItem]) -> list[Seq2SeqItem]:
        oldest, *others = items
        alike = [oldest, *filter(oldest.can_join, others)]
        cost = max(item.tokens for item in alike) * oldest.settings["num_beams"]
        return alike[: max(1, _TOKENS_PER_CALL // cost) if self.batchable else 1]

    def _generate(self, items: list[Seq2SeqItem]) -> list[list[int]]:
        """Return each item's tokens, after the one that the decoder starts with."""
        batch = self._batch([item.inputs for item in items])
        on_device = {name: values.to(self.model.device) for name, values in batch.items()}
        if items[0].seed is None:
            torch.seed()  # Or what is sampled would follow from the last request's seed.
        else:
            torch.manual_seed(items[0].seed)
        with torch.inference_mode():
            return list(self.model.generate(**on_device, **items[0].settings)[:, 1:].tolist())

    def _answer(self, item: Seq2SeqItem, tokens: list[int], context: Context) -> dict[str, Any]:
        ends = self._end_tokens if isinstance(self._end_tokens, list) else [self._end_tokens]
        count = next((place for place, token in enumerate(tokens, 1) if token in ends), len(tokens))
        is_at_limit = count == item.settings["max_new_tokens"]
        ended_itself = tokens[count - 1] in ends and self._config.forced_eos_token_id is None
        context.usage["output_tokens"] = count
        return {
            "text": self.tokenizer.decode(tokens[:count], skip_special_tokens=True),
            "finish_reason": "length" if is_at_limit and not ended_itself else "stop",
        }
