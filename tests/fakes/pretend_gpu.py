"""A pretend CUDA device for the real torch: it computes on the CPU, under CUDA's rules of placement.

Each storage is marked with the card that it is meant to be on. Tensors report that card as their device, and
an operation fails, as it would on a GPU, if it mixes devices or hands a card's memory to NumPy.

It does not see inside TorchScript, and has no kernels, rounding or memory of its own.
"""

import contextlib
import os
from types import SimpleNamespace

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

_MOVES = ("to", "cuda", "cpu", "type_as")
_INDEXING = ("__getitem__", "__setitem__")
_MAY_MIX = ("copy_", "__set__", "_has_compatible_shallow_copy_type", "view_as", "expand_as", "reshape_as")


def card_of(tensor):
    """None for a tensor on the CPU."""
    try:
        return getattr(tensor.untyped_storage(), "pretend_card", None)
    except (NotImplementedError, RuntimeError):  # Sparse and traced tensors have no storage.
        return None


def _put_on(card, tensor):
    if card is not None and tensor.device.type == "cpu":
        tensor.untyped_storage().pretend_card = card
    return tensor


def _card_named(device):
    if isinstance(device, int):
        return device
    device = torch.device(device)
    return (device.index or 0) if device.type == "cuda" else None


def _tensors_in(*values):
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]


def _name(card):
    return "cpu" if card is None else f"cuda:{card}"


class PretendGpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name == "__get__":
            return _attribute(function, args[0])
        if name in ("device", "_parse_to"):
            return function(*map(_as_text, args[:1]), *args[1:], **kwargs)
        if name in _MOVES and isinstance(args[0], torch.Tensor):
            return _moved(name, *args, **kwargs)
        if kwargs.get("device") is not None and torch.device(_as_text(kwargs["device"])).type != "meta":
            return _created(function, args, kwargs)
        inputs = _tensors_in(args, kwargs)
        card = _card_for(name, args, kwargs, inputs)
        result = function(*args, **kwargs)
        for tensor in _tensors_in([*result] if isinstance(result, tuple) else result):
            if not any(tensor is each for each in inputs):
                _put_on(card, tensor)
        return result


def _as_text(device):
    return f"cuda:{device}" if type(device) is int else device


def _attribute(getter, tensor):
    card, name = card_of(tensor), getattr(getter.__self__, "__name__", "")
    if card is not None and name in ("device", "is_cuda", "is_cpu"):
        return {"device": torch.device("cuda", card), "is_cuda": True, "is_cpu": False}[name]
    return getter(tensor)


def _moved(how, tensor, *args, copy=False, **kwargs):
    card, dtype = card_of(tensor), None
    if args and isinstance(args[0], torch.Tensor):
        card, dtype = card_of(args[0]), args[0].dtype
    elif how == "cpu":
        card = None
    elif how == "cuda":
        card = _card_named(args[0] if args else kwargs.get("device", 0))
    else:
        given = {key: _as_text(value) for key, value in kwargs.items()}
        device, dtype, *_ = torch._C._nn._parse_to(*map(_as_text, args), **given)
        if device is not None and device.type == "meta":
            return tensor.to(device, dtype)
        card = card if device is None else _card_named(device)
    return _put_on(card, tensor.to(dtype or tensor.dtype, copy=copy or card != card_of(tensor)))


def _created(function, args, kwargs):
    card = _card_named(kwargs["device"])
    result = function(*args, **kwargs | {"device": "cpu"})
    if not isinstance(result, torch.Tensor) or card_of(result) == card:
        return result
    return _put_on(card, result.clone())  # It may share its memory with an argument.


def _card_for(name, args, kwargs, inputs):
    """The card on which an operation runs. Raises where CUDA would."""
    cards = {card_of(each) for each in inputs}
    if cards <= {None}:
        return None
    if name in ("numpy", "__array__") and not kwargs.get("force"):
        raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first")
    if name in _INDEXING:
        card = card_of(args[0])
        if any(card_of(each) not in (None, card) for each in _tensors_in(args[1]) if each.dim()):
            raise RuntimeError(f"indices should be either on cpu or on the same device ({_name(card)})")
        return card
    if name in _MAY_MIX:
        return card_of(inputs[0])
    # A single number on the CPU goes with any device.
    places = {card_of(each) for each in inputs if card_of(each) is not None or (each.dim() and each.numel())}
    if len(places) > 1:
        found = " and ".join(sorted(map(_name, places)))
        raise RuntimeError(f"Expected all tensors to be on the same device, but found {found} in {name}")
    if kwargs.get("generator") is not None and not getattr(kwargs["generator"], "is_on_card", False):
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    return places.pop()


class Generator(torch.Generator):
    """It draws the CPU's numbers, so a seed gives the same text on both. A real card draws others."""

    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        generator.is_on_card = _card_named(device) is not None
        return generator


def _visible_cards():
    return len(os.environ["CUDA_VISIBLE_DEVICES"].split(","))


def install():
    """Make this process's torch a CUDA build with H100s, for the calling thread and for good."""
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # Its threads would be outside the mode.
    torch.version.cuda = "13.0"
    answers = {
        "is_available": True,
        "current_device": 0,
        "is_current_stream_capturing": False,
        "is_bf16_supported": True,
        "get_device_capability": (9, 0),
        "get_device_properties": SimpleNamespace(total_memory=16 << 30, major=9, minor=0),
        "mem_get_info": (16 << 30, 16 << 30),
        **dict.fromkeys(("memory_allocated", "max_memory_allocated", "memory_reserved"), 0),
        **dict.fromkeys(("synchronize", "empty_cache", "reset_peak_memory_stats", "set_device"), None),
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    torch.cuda.device_count = _visible_cards
    torch.Generator = Generator
    torch.cuda.device = type("device", (contextlib.nullcontext,), {})
    PretendGpu().__enter__()
