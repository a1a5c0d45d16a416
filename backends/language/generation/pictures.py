"""The pictures in a conversation: decode them, and find the tokens and tensors that stand for them."""

import hashlib
import inspect
import math
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import PIL.Image
import torch

from backends.errors import InputError
from backends.execution.footprint import footprint
from backends.language.generation.prompts import TokenizedPrompt
from backends.media.pictures import reduced
from backends.plugins.context import Context

MAX_PICTURES = 16

_PACKABLE_FAMILIES = ("idefics3", "smolvlm", "llava")
"""These only put a picture's embeddings in the place of its tokens'. Others change positions or attention."""
_CACHED_TOKENS = 8192
"""Embeddings are kept for so many tokens, as a cached prefix may end within a picture."""


def can_pack_pictures(model: Any) -> bool:
    return model.config.model_type in _PACKABLE_FAMILIES


@dataclass(frozen=True)
class _Picture:
    image: PIL.Image.Image
    key: int
    """A negative number made from its content, to stand for its tokens in the prefix cache."""
    positions: list[int]
    """Of its tokens in the prompt."""
    tiles: int
    """A processor may cut a picture into tiles, which are embedded apart and have equally many tokens."""


class _EmbeddedPictures:
    """For a packed decoder. A tile is embedded in the step that reaches it, so steps stay short."""

    def __init__(self, pictures: list[_Picture], embed: Callable[[_Picture, int], torch.Tensor]) -> None:
        self.nbytes = sum(footprint(picture.image) for picture in pictures)
        self._pictures = pictures
        self._embed = embed

    def decoder_ids(self, ids: list[int]) -> list[int]:
        keys = {position: picture.key for picture in self._pictures for position in picture.positions}
        return [keys.get(position, token) for position, token in enumerate(ids)]

    def tensors(self, start: int, end: int) -> Mapping[str, torch.Tensor]:
        parts = []
        for picture in self._pictures:
            first, last = bisect_left(picture.positions, start), bisect_left(picture.positions, end)
            if first == last:
                continue
            tile_size = len(picture.positions) // picture.tiles
            tiles = range(first // tile_size, math.ceil(last / tile_size))
            embeddings = torch.cat([self._embed(picture, tile) for tile in tiles])
            parts.append(embeddings[first % tile_size :][: last - first])
        return {"embeddings": torch.cat(parts)} if parts else {}


class _ProcessedPictures:
    """For a model that takes its processor's output along with the whole prompt."""

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self.nbytes = footprint(tensors)
        self._tensors = tensors

    def decoder_ids(self, ids: list[int]) -> list[int]:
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
        self._embeddings: OrderedDict[tuple[int, int], torch.Tensor] = OrderedDict()
        """By the picture's key and the tile."""
        self._processed: dict[int, Any] = {}
        """The processor's output for the latest picture only: it is too large to hold for each request."""

    def refuse_placeholders(self, texts: Iterable[str]) -> None:
        """The model would take such a token in a message's text for a part of a picture."""
        names = [
            getattr(owner, "image_token", None) for owner in (self._processor, self._processor.tokenizer)
        ]
        for text in texts:
            for name in filter(None, names):
                if str(name) in text:
                    raise InputError(f"beside pictures, a message's text cannot have the token {name}")

    def tokenize(self, text: str, urls: list[str], context: Context) -> TokenizedPrompt:
        """`text` is the chat template's, with a placeholder for each picture."""
        if len(urls) > MAX_PICTURES:
            raise InputError(f"the messages have {len(urls)} pictures, and the limit is {MAX_PICTURES}")
        tokenizer = self._processor.tokenizer
        adds_special = not (tokenizer.bos_token and text.startswith(tokenizer.bos_token))
        if self._packed or not urls:
            ids = tokenizer.encode(text, add_special_tokens=adds_special, verbose=False)
            return self._with_embeddings(ids, urls, context) if urls else TokenizedPrompt(ids)
        images = [_decode(url, number, context) for number, url in enumerate(urls, 1)]
        tensors = dict(self._process(text, images, add_special_tokens=adds_special))
        return TokenizedPrompt(tensors.pop("input_ids")[0].tolist(), _ProcessedPictures(tensors))

    def _with_embeddings(self, ids: list[int], urls: list[str], context: Context) -> TokenizedPrompt:
        placeholder = self._model.config.image_token_id
        if ids.count(placeholder) != len(urls):
            raise InputError(
                f"the prompt has {ids.count(placeholder)} places for pictures, and the messages have "
                f"{len(urls)}; put pictures in user messages"
            )
        expanded: list[int] = []
        placed: list[_Picture] = []
        for token in ids:
            if token != placeholder:
                expanded.append(token)
                continue
            if len(expanded) > self._max_length:
                raise InputError(
                    f"the prompt fills this model's context of {self._max_length} tokens before picture "
                    f"{len(placed) + 1}; send fewer pictures, or less text"
                )
            url = urls[len(placed)]
            image = _decode(url, len(placed) + 1, context)
            key = -1 - (int.from_bytes(hashlib.sha256(url.encode()).digest()[:8]) >> 1)
            processed = self._process_alone(image, key)
            tokens = processed["input_ids"][0].tolist()
            positions = [position for position, own in enumerate(tokens, len(expanded)) if own == placeholder]
            pixels = processed["pixel_values"]
            placed.append(_Picture(image, key, positions, tiles=pixels.shape[1] if pixels.ndim == 5 else 1))
            expanded += tokens
        return TokenizedPrompt(expanded, _EmbeddedPictures(placed, self._embed))

    def _embed(self, picture: _Picture, tile: int) -> torch.Tensor:
        embeddings = self._embeddings.pop((picture.key, tile), None)
        if embeddings is None:
            embeddings = self._run_vision_tower(picture, tile)
        while self._embeddings and sum(map(len, self._embeddings.values())) > _CACHED_TOKENS:
            self._embeddings.popitem(last=False)
        self._embeddings[picture.key, tile] = embeddings
        return embeddings

    def _run_vision_tower(self, picture: _Picture, tile: int) -> torch.Tensor:
        model = self._model
        wanted = inspect.signature(model.base_model.get_image_features).parameters
        inputs = {}
        for name, tensor in self._process_alone(picture.image, picture.key).items():
            if name in wanted:
                part = tensor[:, tile : tile + 1] if picture.tiles > 1 else tensor
                inputs[name] = part.to(model.device, model.dtype if part.is_floating_point() else None)
        return torch.cat([*model.base_model.get_image_features(**inputs, return_dict=True).pooler_output])

    def _process_alone(self, image: PIL.Image.Image, key: int) -> Any:
        if key not in self._processed:
            placeholder = str(self._processor.image_token)
            self._processed = {key: self._process(placeholder, [image], add_special_tokens=False)}
        return self._processed[key]

    def _process(self, text: str, images: list[PIL.Image.Image], *, add_special_tokens: bool) -> Any:
        try:
            return self._processor(
                text=[text], images=[images], add_special_tokens=add_special_tokens, return_tensors="pt"
            )
        except (ValueError, StopIteration) as error:
            raise InputError(f"the model's processor refuses these pictures: {error}") from None


def _decode(url: str, number: int, context: Context) -> PIL.Image.Image:
    try:
        return reduced(context.image(url))
    except InputError as error:
        raise InputError(f"picture {number}: {error}") from None
