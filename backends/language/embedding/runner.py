"""What every embedding model does with a request, whichever library runs it."""

import dataclasses
import re
from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from backends.errors import InputError
from backends.language import padding
from backends.language.embedding.planning import Costs, Planned, run_planned
from backends.language.parameters import as_text, checked_parameters
from backends.media import decoding, pictures
from backends.plugins.context import Context
from backends.plugins.options import unknown
from backends.plugins.runner import Runner

_MEDIA_URL = re.compile(r"\s*data:(image|audio|video)/[\w.+-]+[;,]", re.IGNORECASE)
_SOUND_OR_VIDEO = re.compile(
    rb"RIFF....(WAVE|AVI )|fLaC[\0\x80]|OggS\0|ID3[\2-\4]|\x1aE\xdf\xa3|\0\0..ftyp(?!avi|mif|hei)", re.DOTALL
)
PICTURE = object()
"""The `kind` of pictures. That of texts is the name of their prompt."""


class Parameters(msgspec.Struct):
    dimensions: Annotated[int, msgspec.Meta(ge=1)] | None = None
    input_type: str | None = None
    truncate: bool = True


def count_tokens(count: int, limit: int | None, truncate: bool, context: Context) -> int:
    """Note an input's usage. Gives its length once it is cut."""
    if limit and count > limit and not truncate:
        raise InputError(
            f"the text has {count} tokens and this model takes {limit}; shorten it, or allow truncate"
        )
    context.usage |= {
        "input_tokens": min(count, limit or count),
        "truncated_inputs": int(count > (limit or count)),
    }
    return context.usage["input_tokens"]


class Embedder(Runner):
    task = "embedding"
    parameters = Parameters.__struct_fields__
    modalities: Collection[str] = ("text",)
    max_length: int | None = None
    prompts: Mapping[str, str] = {}
    default_prompt: str | None = None

    @abstractmethod
    def encode(self, values: list[Any], kind: Any) -> Sequence[NDArray[Any]]:
        """One pass over texts or pictures."""

    def length(self, text: str) -> int:
        raise NotImplementedError

    def decode(self, ids: list[int]) -> str:
        raise NotImplementedError

    def check_padding(self, rounding: float) -> None:
        """Stop batching if a text's vector would depend on its batch mates."""
        if self.batchable and "text" in self.modalities:
            self.batchable = padding.is_harmless(lambda texts: self.encode(texts, None), rounding)

    def preheat(self, padding_cost: float = 1.0) -> None:
        def run(rows: int, words: int) -> int:
            text = " ".join(["word"] * words)
            self.encode([text] * (rows if self.batchable else 1), None)
            return (rows if self.batchable else 1) * min(self.length(text), self.max_length or 10**9)

        takes_text = "text" in self.modalities
        self._costs = Costs.measure(run, padding_cost) if takes_text else Costs(seconds_per_pass=1.0)
        sample = self.sample()
        self._width = len(self.encode([sample], None if takes_text else PICTURE)[0])
        self.facts = {
            "dimensions": self._width,
            "max_model_len": self.max_length,
            "modalities": [*self.modalities],
        }
        self.batch_seconds = self._costs.batch_seconds if takes_text else 0.5
        if takes_text:
            self.facts["costs"] = dataclasses.asdict(self._costs)

    def sample(self) -> Any:
        if "text" in self.modalities:
            return "Hello."
        import PIL.Image

        return PIL.Image.new("RGB", (64, 64))

    def prepare(self, item: Any, context: Context) -> Planned:
        wanted = checked_parameters(context.parameters, Parameters)
        if (wanted.dimensions or 0) > self._width:
            raise InputError(
                f'"dimensions" is {wanted.dimensions}, but this model gives {self._width}', param="dimensions"
            )
        if wanted.input_type is not None and wanted.input_type not in self.prompts:
            raise InputError(unknown("input_type", wanted.input_type, self.prompts), param="input_type")
        if self._is_picture(item):
            return Planned(pictures.reduced(context.image(item)), 1, PICTURE)
        text = self._from_ids(item, context) if isinstance(item, list) and item else as_text(item)
        prompt = wanted.input_type or self.default_prompt
        count = self.length(self.prompts.get(prompt or "", "") + text)
        if not count:
            raise InputError("the text is empty")
        return Planned(text, count_tokens(count, self.max_length, wanted.truncate, context), prompt)

    def predict(self, items: list[Any], contexts: list[Context]) -> list[Any]:
        return run_planned(items, self._costs, self.encode)

    def finish(self, output: Any, context: Context) -> Any:
        vector = np.asarray(output, np.float32)
        if dimensions := context.parameters.get("dimensions"):
            return normalised(vector[:dimensions])
        return vector

    def _is_picture(self, item: Any) -> bool:
        item = decoding.unwrap(item)
        named = _MEDIA_URL.match(item) if isinstance(item, str) else None
        if (named and named[1].lower() != "image") or (
            isinstance(item, bytes) and _SOUND_OR_VIDEO.match(item)
        ):
            raise InputError(
                f"audio and video cannot be embedded; this model takes {' or '.join(self.modalities)}"
            )
        if "image" not in self.modalities:
            if named:
                raise InputError("this model embeds text, not pictures")
            return False
        return "text" not in self.modalities or bool(named) or not isinstance(item, str | list)

    def _from_ids(self, item: list[Any], context: Context) -> str:
        if not all(type(each) is int for each in item):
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
