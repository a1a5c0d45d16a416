"""What every embedding model does with a request, whichever library runs it."""

import dataclasses
from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from backends.engines.lanes import Lanes
from backends.errors import InputError
from backends.language import padding
from backends.language.embedding import inputs
from backends.language.embedding.planning import Costs, Planned, run_planned
from backends.language.parameters import as_text, checked_parameters
from backends.media import pictures
from backends.plugins.context import Context
from backends.plugins.options import unknown
from backends.plugins.runner import Runner

TEXT = frozenset(["text"])
PICTURE = object()
"""The `Planned.kind` of a picture. A text's kind is the name of its prompt."""


class Parameters(msgspec.Struct):
    dimensions: Annotated[int, msgspec.Meta(ge=1)] | None = None
    input_type: str | None = None
    truncate: bool = True


def count_tokens(count: int, limit: int | None, truncate: bool, context: Context) -> int:
    """Record an input's token usage, and return its length after truncation."""
    is_too_long = bool(limit and count > limit)
    if is_too_long and not truncate:
        raise InputError(
            f"the text has {count} tokens and this model takes {limit}; shorten it, or allow truncate"
        )
    context.usage |= {
        "input_tokens": min(count, limit or count),
        "truncated_inputs": int(is_too_long),
    }
    return context.usage["input_tokens"]


class Embedder(Runner):
    """The base of the embedding runners. A subclass holds the model, and one worker owns it."""

    task = "embedding"
    parameters = Parameters.__struct_fields__
    modalities: Collection[str] = ("text",)
    accepted: Collection[frozenset[str]] = (TEXT,)
    """Each set of modalities that one input may have."""
    max_length: int | None = None
    prompts: Mapping[str, str] = {}
    default_prompt: str | None = None
    lanes: Lanes | None = None

    @abstractmethod
    def encode(self, values: list[Any], kind: Any) -> Sequence[NDArray[Any]]:
        """Embed prepared inputs of one kind in one forward pass."""

    def token_count(self, text: str) -> int:
        raise NotImplementedError

    def decode(self, ids: list[int]) -> str:
        raise NotImplementedError

    def check_padding(self, rounding: float) -> None:
        """Turn batching off if a text's vector would depend on the other texts in its batch."""
        if self.batchable and TEXT in self.accepted:
            self.batchable = padding.is_harmless(lambda texts: self.encode(texts, None), rounding)

    def preheat(self, padding_cost: float = 1.0) -> None:
        """Warm the model up, measure what a pass costs, and fill in `facts`."""

        def run(rows: int, words: int) -> int:
            text = " ".join(["word"] * words)
            batch_size = rows if self.batchable else 1
            self.encode([text] * batch_size, None)
            return batch_size * min(self.token_count(text), self.max_length or 10**9)

        takes_text = TEXT in self.accepted
        self._costs = Costs.measure(run, padding_cost) if takes_text else Costs(seconds_per_pass=1.0)
        self._dimensions = len(self.sample_vector())
        self.facts = {
            "dimensions": self._dimensions,
            "max_model_len": self.max_length,
            "modalities": [*self.modalities],
        }
        self.batch_seconds = self._costs.batch_seconds if takes_text else 0.5
        if takes_text:
            self.facts["costs"] = dataclasses.asdict(self._costs)

    def sample(self) -> Any:
        return "Hello."

    def sample_vector(self) -> NDArray[Any]:
        return self.encode([self.sample()], None)[0]

    def prepare(self, item: Any, context: Context) -> Planned:
        parameters = checked_parameters(context.parameters, Parameters)
        if (parameters.dimensions or 0) > self._dimensions:
            raise InputError(
                f'"dimensions" is {parameters.dimensions}, but this model gives {self._dimensions}',
                param="dimensions",
            )
        if parameters.input_type is not None and parameters.input_type not in self.prompts:
            raise InputError(unknown("input_type", parameters.input_type, self.prompts), param="input_type")
        parts = inputs.split(item, self.modalities, context.max_image_pixels)
        inputs.check_accepted(parts, self.accepted)
        if parts.keys() != TEXT:
            return self.prepare_media(parts, parameters, context)
        value = parts["text"]
        text = self._from_ids(value, context) if isinstance(value, list) and value else as_text(value)
        return self.prepare_text(text, parameters, context)

    def prepare_media(self, parts: inputs.Parts, parameters: Parameters, context: Context) -> Planned:
        """Prepare an input that is more than a text. Unless a subclass accepts others, it is a picture."""
        return Planned(pictures.reduced(context.image(parts["image"])), 1, PICTURE)

    def prepare_text(self, text: str, parameters: Parameters, context: Context) -> Planned:
        prompt = parameters.input_type or self.default_prompt
        count = self.token_count(self.prompts.get(prompt or "", "") + text)
        if not count:
            raise InputError("the text is empty")
        return Planned(text, count_tokens(count, self.max_length, parameters.truncate, context), prompt)

    def predict(self, items: list[Any], contexts: list[Context]) -> list[Any]:
        return run_planned(items, self._costs, self.encode, self.lanes)

    def finish(self, output: Any, context: Context) -> Any:
        vector = np.asarray(output, np.float32)
        if dimensions := context.parameters.get("dimensions"):
            return normalised(vector[:dimensions])
        return vector

    def _from_ids(self, item: list[Any], context: Context) -> str:
        if not all(type(token) is int for token in item):
            return as_text(item)
        if not context.options["token_ids"]:
            raise InputError(
                "the input is token ids, which are likely another tokenizer's; send text. In LangChain, set "
                "check_embedding_ctx_length=False. If they are this model's own, set options.token_ids"
            )
        return self.decode(item)


def normalised(vectors: NDArray[Any]) -> NDArray[Any]:
    result: NDArray[Any] = vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
    return result
