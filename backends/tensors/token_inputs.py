"""Fill in the inputs of a language model that follow from its `input_ids`, as transformers does.

Exporting a model makes its mask, its positions and its cache required, though a caller rarely needs to
choose them.
"""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from backends.errors import InputError
from backends.plugins.context import Context
from backends.plugins.runner import TensorSpec
from backends.tensors.conversion import Tensors, cast, shaped

_CACHE = re.compile(r"past([_.\d].*)?")
# These model types count positions from after the padding token, and not from 0.
_OFFSET_POSITIONS = re.compile(
    "roberta|camembert|mpnet|longformer|luke|data2vec|esm|xmod|ibert|layoutlmv3|lilt"
)
_MODEL_TYPE = re.compile(r'"model_type":\s*"([\w-]+)')


class TokenInputs:
    """Derives a language model's attention mask, token types, positions and empty KV cache from `input_ids`.

    `names` are the required inputs that a request may therefore leave out: none for other kinds of model.
    A runner owns it, and it does not change once built.
    """

    def __init__(self, inputs: Sequence[TensorSpec], context: Context) -> None:
        self._specs = specs = {spec.name: spec for spec in inputs}
        self._caches: list[str] = []
        self.names: list[str] = []
        if "input_ids" not in specs or not _is_matrix(specs["input_ids"]):
            return
        derivable = ["token_type_ids", "attention_mask"]
        if "decoder_input_ids" not in specs:  # Else the cache and the positions are the decoder's.
            self._caches = [name for name in specs if _CACHE.fullmatch(name)]
            is_known = self._caches or _model_types(context)  # A decoder, or an encoder that says its kind.
            if is_known and not counts_positions_from_an_offset(context):
                derivable.append("position_ids")
        if any(_length_axis(specs[name]) is None for name in self._caches):
            self._caches = []
            derivable = ["token_type_ids"]
        derivable = [name for name in derivable if name in specs and _is_matrix(specs[name])]
        # Without that switch, a model reads its encoder's states only from the cache.
        if self._caches and "use_cache_branch" in specs:
            derivable += [*self._caches, "use_cache_branch"]
        elif not any("encoder" in name for name in self._caches):
            derivable += self._caches
        self.names = [name for name in derivable if specs[name].required]

    def fill(self, feed: Tensors) -> Tensors:
        """Return the feed with the derived inputs that it lacks."""
        missing = [name for name in self.names if name not in feed]
        if not missing:
            return feed
        if getattr(feed.get("input_ids"), "ndim", 0) != 2:
            raise InputError(f'input "{missing[0]}" is missing; send it, or input_ids as [batch, length]')
        rows, length = feed["input_ids"].shape
        cached = self._cached_length(feed)
        mask = feed.get("attention_mask", np.ones((rows, cached + length), np.int64))
        filled = dict(feed)
        for name in missing:
            spec = self._specs[name]
            if name in self._caches and cached:
                raise InputError(f'input "{name}" is missing; send the whole cache, or none of it')
            if name in self._caches:
                value: Any = np.zeros(_empty_shape(spec, rows))
            elif name == "use_cache_branch":
                value = np.full((1,) * len(spec.shape or ()), cached > 0)
            elif name == "position_ids" and getattr(mask, "ndim", 0) == 2:
                value = np.maximum(np.cumsum(mask != 0, axis=1) - 1, 0)[:, mask.shape[1] - length :]
            elif name == "position_ids":
                value = np.tile(np.arange(cached, cached + length), (rows, 1))
            elif name == "attention_mask":
                value = mask
            else:
                value = np.zeros((rows, length), np.int64)
            filled[name] = shaped(cast(value, spec), spec)
        return {name: filled[name] for name in (*self._specs, *feed) if name in filled}

    def _cached_length(self, feed: Tensors) -> int:
        for name in self._caches:
            if name in feed and "encoder" not in name:
                return int(feed[name].shape[_length_axis(self._specs[name]) or 0])
        return 0


def _is_matrix(spec: TensorSpec) -> bool:
    return spec.dtype != "json" and (spec.shape is None or len(spec.shape) == 2)


def _length_axis(spec: TensorSpec) -> int | None:
    """The sequence axis of a KV cache input, or None if its shape does not tell.

    A cache has one dynamic axis for its length, and may have one before that for the batch.
    """
    dynamic_axes = [axis for axis, size in enumerate(spec.shape or ()) if isinstance(size, str)]
    return (
        dynamic_axes[-1]
        if len(dynamic_axes) == 2 or (len(dynamic_axes) == 1 and dynamic_axes[0] > 1)
        else None
    )


def _empty_shape(spec: TensorSpec, rows: int) -> list[int]:
    sizes = [rows if isinstance(size, str) else size for size in spec.shape or ()]
    sizes[_length_axis(spec) or 0] = 0
    return sizes


def counts_positions_from_an_offset(context: Context) -> bool:
    return any(map(_OFFSET_POSITIONS.search, _model_types(context)))


def _model_types(context: Context) -> list[str]:
    """Every `model_type` in config.json, those of sub-models included."""
    config = context.path / "config.json"
    return _MODEL_TYPE.findall(config.read_text(errors="replace")) if config.is_file() else []
