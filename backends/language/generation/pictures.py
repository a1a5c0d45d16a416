"""The pictures in a conversation: decode them, and find the tokens and tensors that stand for them."""

import hashlib
import inspect
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import PIL.Image
import torch

from backends.errors import InputError
from backends.execution.footprint import footprint
from backends.language.generation.prompts import TokenizedPrompt
from backends.media import pictures
from backends.plugins.context import Context

MAX_PICTURES = 16

_PACKABLE_FAMILIES = ("idefics3", "smolvlm", "llava")
"""These only put a picture's embeddings in the place of its tokens'. Others change positions or attention."""
_CACHED_EMBEDDINGS = 8


def can_pack_pictures(model: Any) -> bool:
    return model.config.model_type in _PACKABLE_FAMILIES


@dataclass(frozen=True)
class _Picture:
    image: PIL.Image.Image
    key: int
    """A negative number made from its content, to stand for its tokens in the prefix cache."""


class _EmbeddedPictures:
    """For a packed decoder. A picture is embedded in the step that reaches it, if any does."""

    is_divisible = True

    def __init__(
        self, placed: list[tuple[_Picture, list[int]]], embed: Callable[[_Picture], torch.Tensor]
    ) -> None:
        """`placed` has each picture with the positions of its tokens."""
        self.nbytes = sum(footprint(picture.image) for picture, _ in placed)
        self._placed = placed
        self._embed = embed

    def mark(self, ids: list[int]) -> list[int]:
        keys = {position: picture.key for picture, positions in self._placed for position in positions}
        return [keys.get(position, token) for position, token in enumerate(ids)]

    def tensors(self, start: int, end: int) -> Mapping[str, torch.Tensor]:
        parts = []
        for picture, positions in self._placed:
            first, last = bisect_left(positions, start), bisect_left(positions, end)
            if first < last:
                parts.append(self._embed(picture)[first:last])
        return {"embeddings": torch.cat(parts)} if parts else {}


class _ProcessedPictures:
    """For a model that takes its processor's output along with the whole prompt."""

    is_divisible = False

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self.nbytes = footprint(tensors)
        self._tensors = tensors

    def mark(self, ids: list[int]) -> list[int]:
        return ids

    def tensors(self, start: int, end: int) -> Mapping[str, torch.Tensor]:
        return self._tensors


class PictureReader:
    """An image-and-text model's processor, and its latest pictures' embeddings. Its `Engine` owns it."""

    def __init__(self, model: Any, processor: Any, max_length: int, *, packed: bool) -> None:
        self._model = model
        self._processor = processor
        self._max_length = max_length
        self._packed = packed
        self._embeddings: OrderedDict[int, torch.Tensor] = OrderedDict()

    def tokenize(self, text: str, urls: list[str], context: Context) -> TokenizedPrompt:
        """`text` is the chat template's, with a placeholder for each picture."""
        if len(urls) > MAX_PICTURES:
            raise InputError(f"the messages have {len(urls)} pictures, and the limit is {MAX_PICTURES}")
        tokenizer = self._processor.tokenizer
        adds_special = not (tokenizer.bos_token and text.startswith(tokenizer.bos_token))
        ids = tokenizer.encode(text, add_special_tokens=adds_special, verbose=False)
        if not urls:
            return TokenizedPrompt(ids)
        if self._packed:
            return self._with_embeddings(ids, urls, context)
        images = [_decode(url, number, context).image for number, url in enumerate(urls, 1)]
        tensors = dict(self._process(text, images, add_special_tokens=adds_special))
        return TokenizedPrompt(tensors.pop("input_ids")[0].tolist(), _ProcessedPictures(tensors))

    def _with_embeddings(self, ids: list[int], urls: list[str], context: Context) -> TokenizedPrompt:
        placeholder = self._model.config.image_token_id
        if ids.count(placeholder) != len(urls):
            raise InputError(
                f"the prompt has {ids.count(placeholder)} places for pictures, and the messages have "
                f"{len(urls)}; put pictures in user messages, and leave {self._processor.image_token} out of "
                "the text"
            )
        expanded: list[int] = []
        placed: list[tuple[_Picture, list[int]]] = []
        for token in ids:
            if token != placeholder:
                expanded.append(token)
                continue
            if len(expanded) > self._max_length:
                raise InputError(
                    f"the prompt fills this model's context of {self._max_length} tokens before picture "
                    f"{len(placed) + 1}; send fewer pictures, or less text"
                )
            picture = _decode(urls[len(placed)], len(placed) + 1, context)
            tokens = self._process_alone(picture)["input_ids"][0].tolist()
            positions = [position for position, own in enumerate(tokens, len(expanded)) if own == placeholder]
            placed.append((picture, positions))
            expanded += tokens
        return TokenizedPrompt(expanded, _EmbeddedPictures(placed, self._embed))

    def _embed(self, picture: _Picture) -> torch.Tensor:
        """The processor runs a second time here, as its output is too large to hold for a waiting request."""
        if picture.key not in self._embeddings:
            model = self._model
            wanted = inspect.signature(model.base_model.get_image_features).parameters
            processed = self._process_alone(picture).to(model.device, model.dtype)
            inputs = {name: tensor for name, tensor in processed.items() if name in wanted}
            features = model.base_model.get_image_features(**inputs, return_dict=True).pooler_output
            self._embeddings[picture.key] = torch.cat([*features])
            if len(self._embeddings) > _CACHED_EMBEDDINGS:
                self._embeddings.popitem(last=False)
        self._embeddings.move_to_end(picture.key)
        return self._embeddings[picture.key]

    def _process_alone(self, picture: _Picture) -> Any:
        return self._process(str(self._processor.image_token), [picture.image], add_special_tokens=False)

    def _process(self, text: str, images: list[PIL.Image.Image], *, add_special_tokens: bool) -> Any:
        try:
            return self._processor(
                text=[text], images=[images], add_special_tokens=add_special_tokens, return_tensors="pt"
            )
        except (ValueError, StopIteration) as error:
            raise InputError(f"the model's processor refuses these pictures: {error}") from None


def _decode(url: str, number: int, context: Context) -> _Picture:
    try:
        image = pictures.reduced(context.image(url))
    except InputError as error:
        raise InputError(f"picture {number}: {error}") from None
    digest = hashlib.sha256(url.encode()).digest()
    return _Picture(image, key=-1 - (int.from_bytes(digest[:8]) >> 1))
