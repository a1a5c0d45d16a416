"""The three ways that a request's tensors become items, and the items' outcomes tensors again."""

import math
import struct
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from backends.messages import Description, Item, Outcome, Tensor
from backends.plugins.options import unknown
from backends.tensors import datatypes
from backends.tensors.datatypes import INPUT, OUTPUT
from serving import json_text
from serving.api.v2.tensors import Part, invalid
from serving.concurrency import compute
from serving.errors import ModelbayError
from serving.pool.request import Answer, Budget, Request, too_many_inputs

_MAX_TOKENS = 1 << 20
_SETTINGS = {
    "request_output_len": ("INT32", "max_tokens"),
    "runtime_top_k": ("INT32", "top_k"),
    "runtime_top_p": ("FP32", "top_p"),
    "temperature": ("FP32", "temperature"),
    "repetition_penalty": ("FP32", "repetition_penalty"),
    "random_seed": ("UINT64", "seed"),
}
"""For a row of `input_ids`: each input's datatype, and the parameter that it sets."""
TOKEN_INPUTS = {"input_ids": ("INT32", [-1, -1]), "input_lengths": ("INT32", [-1, 1])}
TOKEN_INPUTS |= {name: (datatype, [-1, 1]) for name, (datatype, _) in _SETTINGS.items()}
TOKEN_OUTPUTS = {"output_ids": ("INT32", [-1, 1, -1]), "sequence_length": ("INT32", [-1, 1])}


def takes_tokens(model: Description) -> bool:
    return model.task == "text-generation" and model.streams and not model.hooks


def declared_inputs(model: Description) -> list[dict[str, Any]]:
    return [] if "preprocess" in model.hooks else model.inputs


def gives_own_tensors(model: Description) -> bool:
    """Whether it is a tensor runtime's. Such a model may have no inputs, or declare no outputs."""
    return bool(model.inputs or model.outputs)


class Whole:
    """The tensors together are one item.

    A form belongs to one request's task, which may lend it to a thread while it waits in `compute`.
    """

    def __init__(
        self, tensors: tuple[Tensor, ...], content: Any, wanted: tuple[str, ...], max_items: int
    ) -> None:
        self._tensors = tensors
        self._content = content
        self._wanted = wanted
        self._max_items = max_items

    async def fill(self, request: Request, parameters: Mapping[str, Any]) -> None:
        """Give a new request its items, and say what outputs it wants."""
        request.items = [Item(self._content, False, self._tensors) if self._tensors else Item(b"{}", True)]
        request.outputs = self._wanted

    async def outputs(self, answer: Answer, budget: Budget) -> Sequence[Part]:
        """The output tensors. Any bytes that are made for them are charged to the budget."""
        [outcome] = answer.outcomes
        if len(outcome.tensors) == 1 and outcome.tensors[0].shape:  # The usual answer.
            return [(outcome.tensors[0], outcome.output)]
        if outcome.tensors:
            parts = _parts(outcome)
        else:
            budget.charge(answer.size)
            parts = await compute(answer.size, _parts, outcome)
        # Clients index text, so it is never a scalar.
        return [
            (
                replace(tensor, shape=(1,)) if tensor.datatype == "BYTES" and not tensor.shape else tensor,
                content,
            )
            for tensor, content in parts
        ]

    def _check_count(self, tensor: Tensor, count: int) -> None:
        if count > self._max_items:
            raise too_many_inputs(self._max_items)
        if not count:
            raise invalid(f'input "{tensor.name}" is empty')


class Elements(Whole):
    """Each element of the one BYTES tensor is an item: text if it is UTF-8. The answers are stacked."""

    async def fill(self, request: Request, parameters: Mapping[str, Any]) -> None:
        [tensor] = self._tensors
        self._check_count(tensor, math.prod(tensor.shape))
        request.items = await compute(tensor.size, lambda: [*map(_item, _read(tensor, bytes(self._content)))])
        request.listed = True
        request.field_name = INPUT
        request.outputs = self._wanted

    async def outputs(self, answer: Answer, budget: Budget) -> Sequence[Part]:
        budget.charge(answer.size)
        return await compute(answer.size, self._stacked, answer)

    def _stacked(self, answer: Answer) -> Sequence[Part]:
        first_row = [tensor for tensor, _ in _parts(answer.outcomes[0])]
        contents = [bytearray() for _ in first_row]
        for outcome in answer.outcomes:
            row = _parts(outcome)
            if [_layout(tensor) for tensor, _ in row] != [_layout(tensor) for tensor in first_row]:
                raise invalid(
                    "the answers differ in shape, so they make no tensor; send one element at a time"
                )
            for stacked, (_, content) in zip(contents, row, strict=True):
                stacked += content
        return [
            (
                Tensor(tensor.name, tensor.datatype, self._tensors[0].shape + tensor.shape, len(content)),
                content,
            )
            for tensor, content in zip(first_row, contents, strict=True)
        ]


def _layout(tensor: Tensor) -> tuple[str, str, tuple[int, ...]]:
    return tensor.name, tensor.datatype, tensor.shape


class _Generated(msgspec.Struct):
    token_ids: list[int]


class Tokens(Whole):
    """FauxPilot's form for a causal model. Each row is a prompt, with its own settings."""

    async def fill(self, request: Request, parameters: Mapping[str, Any]) -> None:
        self._prompts, row_parameters = await compute(len(self._content), self._rows)
        request.budget.charge(len(self._prompts) * len(request.parameters))
        request.items = [
            Item(msgspec.json.encode({"prompt": prompt}), is_json=True) for prompt in self._prompts
        ]
        shared = {**parameters, "token_ids": True}
        request.item_parameters = [msgspec.json.encode(shared | own) for own in row_parameters]
        request.listed = True
        request.field_name = "input_ids"
        request.output_type = _Generated

    def _rows(self) -> tuple[list[list[int]], list[dict[str, Any]]]:
        """Each row's prompt, and its own parameters."""
        for kind, names, known in (
            ("input", [tensor.name for tensor in self._tensors], TOKEN_INPUTS),
            ("output", self._wanted, TOKEN_OUTPUTS),
        ):
            if unknown_names := [name for name in names if name not in known]:
                raise invalid(unknown(kind, unknown_names[0][:200], known))
        given = {
            tensor.name: (tensor, part)
            for tensor, part in datatypes.split(self._tensors, bytes(self._content))
        }
        tensor, content = given.pop("input_ids")
        if len(tensor.shape) != 2:
            raise invalid('input "input_ids" must have the shape [batch, length]')
        rows, width = tensor.shape
        self._check_count(tensor, rows)
        if rows * width > _MAX_TOKENS:
            raise ModelbayError("too_large", f'input "input_ids" has more than {_MAX_TOKENS:,} tokens')
        ids = _read(tensor, content)
        columns = {name: _column(*given[name], rows) for name in given}
        lengths = columns.pop("input_lengths", [width] * rows)
        if not all(type(length) is int and 0 < length <= width for length in lengths):
            raise invalid(f'input "input_lengths" takes whole numbers from 1 to {width}')
        prompts = [ids[row * width : row * width + lengths[row]] for row in range(rows)]
        parameters = [{_SETTINGS[name][1]: columns[name][row] for name in columns} for row in range(rows)]
        return prompts, parameters

    async def outputs(self, answer: Answer, budget: Budget) -> Sequence[Part]:
        parts = await compute(answer.size + len(self._content), self._padded, answer)
        budget.charge(sum(tensor.size for tensor, _ in parts))
        return parts

    def _padded(self, answer: Answer) -> Sequence[Part]:
        made = (msgspec.json.decode(outcome.output, type=_Generated).token_ids for outcome in answer.outcomes)
        rows = [prompt + new for prompt, new in zip(self._prompts, made, strict=True)]
        width = max(map(len, rows))
        outputs = {
            "output_ids": (
                (len(rows), 1, width),
                [id for row in rows for id in row + [0] * (width - len(row))],
            ),
            "sequence_length": ((len(rows), 1), [*map(len, rows)]),
        }
        return [
            (Tensor(name, "INT32", shape, 4 * len(values)), struct.pack(f"<{len(values)}i", *values))
            for name, (shape, values) in outputs.items()
            if name in (self._wanted or outputs)
        ]


def depends_on_model(tensors: Sequence[Tensor]) -> bool:
    """False if these can only be `Whole`, so that a lazy backend need not load to say."""
    for tensor in tensors:
        if tensor.name == "input_ids":
            return True
    return not tensors or _is_list(tensors)


def form_for(model: Description, tensors: Sequence[Tensor]) -> type[Whole]:
    if not tensors and not gives_own_tensors(model):
        raise invalid("`inputs` is empty; this model needs at least one")
    if _is_list(tensors):
        return Whole if INPUT in (spec["name"] for spec in declared_inputs(model)) else Elements
    return Tokens if tensors and takes_tokens(model) else Whole


def _is_list(tensors: Sequence[Tensor]) -> bool:
    return len(tensors) == 1 and tensors[0].name == INPUT and tensors[0].datatype == "BYTES"


def _read(tensor: Tensor, content: Any) -> list[Any]:
    """This parses in the server, so first see that there is no more than the shape has room for."""
    max_values = (1 + math.prod(tensor.shape)) * (1 + 2 * len(tensor.shape))
    if tensor.is_json and json_text.count_values(bytes(content)) > max_values:
        raise invalid(f'input "{tensor.name}" has more data than its shape, {list(tensor.shape)}')
    return datatypes.read(tensor, content)


def _column(tensor: Tensor, content: memoryview, rows: int) -> list[Any]:
    values = _read(tensor, content) if tensor.shape in ((rows,), (rows, 1)) else [None]
    if not all(type(value) is int or (type(value) is float and math.isfinite(value)) for value in values):
        raise invalid(f'input "{tensor.name}" takes finite numbers in the shape [{rows}, 1]')
    return values


def _item(element: bytes) -> Item:
    try:
        return Item(msgspec.json.encode(element.decode()), is_json=True)
    except UnicodeError:
        return Item(element, is_json=False)


def _parts(outcome: Outcome) -> list[Part]:
    """An answer without arrays is one text: itself if it is a string, else its JSON."""
    if outcome.tensors or not outcome.output:  # A Triton model's response may have no outputs.
        return [*datatypes.split(outcome.tensors, outcome.output)]
    text = msgspec.json.decode(outcome.output).encode() if outcome.output[:1] == b'"' else outcome.output
    return [(Tensor(OUTPUT, "BYTES", (), 4 + len(text)), datatypes.packed([text]))]
