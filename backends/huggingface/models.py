"""Load a transformers model as its options say: dtype, device, int8, and dropped modules."""

import gc
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NoReturn

import safetensors
import torch
import transformers

from backends.errors import BundleError
from backends.huggingface import checkpoints, folder
from backends.plugins.context import Context
from backends.plugins.options import unknown

UNLIMITED = 10**9
"""A length from here up stands for no limit."""

_ROUNDING_STEPS = 8  # How far the rounding errors of all layers add up.
_HALF_TYPES = {"BF16": "bfloat16", "F16": "float16"}  # By their names in safetensors.
_LENGTH_KEYS = ("max_position_embeddings", "max_seq_len", "max_target_positions")
_POSITION_TABLES = (
    *("position_embeddings", "position_embedding", "char_position_embeddings"),
    *("embed_positions", "positions_embed", "pos_encoding", "wpe"),
)


def placement(context: Context) -> dict[str, Any]:
    """Return the dtype and device arguments for `from_pretrained`."""
    dtype = context.options["dtype"]
    device_map = context.options["device_map"]
    if context.device != "cpu":
        arguments = {"dtype": dtype, "device_map": device_map or context.device}
        if device_map and context.memory_limit:  # accelerate plans by free memory, not by the limit.
            for_weights = int(0.9 * context.memory_limit)
            arguments["max_memory"] = dict.fromkeys(range(torch.cuda.device_count()), for_weights)
        return arguments
    devices = device_map.values() if isinstance(device_map, dict) else [device_map]
    if other_devices := [str(device) for device in devices if device not in (None, "auto", "cpu")]:
        raise BundleError(
            f"options.device_map asks for {other_devices[0]}, but the backend's device is the cpu"
        )
    # On most CPUs, half precision is slower, and rounds enough for batching to change an answer.
    return {"dtype": "float32" if dtype == "auto" else dtype}


def load(auto_class: str, context: Context, may_lack: tuple[str, ...] = ()) -> tuple[Any, list[str]]:
    """Load the model. Also return the weights under the prefixes `may_lack` that are missing."""
    from_pretrained = partial(
        getattr(transformers, auto_class).from_pretrained,
        trust_remote_code=context.options["trust_remote_code"],
        **placement(context),
    )
    model, missing = checkpoints.load(from_pretrained, context, may_lack=may_lack)
    allow_for_half_precision(model, context)
    return quantised(model, context), missing


def load_as_stored(auto_class: str, context: Context) -> Any:
    """Load the model on the CPU without rounding its weights, and if they are all of one type, in that type.

    Its tensors are then the file's own pages, and take no memory that the system cannot have back.
    """
    stored: set[str] = set()
    for path in context.path.glob("*.safetensors"):
        with safetensors.safe_open(path, "pt") as file:
            stored |= {file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118
    dtype = _HALF_TYPES.get(stored.pop(), "float32") if len(stored) == 1 else "float32"
    model, _ = checkpoints.load(
        partial(getattr(transformers, auto_class).from_pretrained, dtype=dtype), context
    )
    return model


def load_config(context: Context) -> Any:
    trust = context.options["trust_remote_code"]
    return transformers.AutoConfig.from_pretrained(context.path, trust_remote_code=trust)


def allow_for_half_precision(model: Any, context: Context) -> None:
    """Widen the tolerance `context.rounding` if the model has half-precision weights.

    On a GPU, `dtype: auto` takes the checkpoint's own type, which rounds far more than float32.
    """
    for dtype in {weight.dtype for weight in model.parameters()} & {torch.float16, torch.bfloat16}:
        allow_for_rounding(dtype, context)


def allow_for_rounding(dtype: torch.dtype, context: Context) -> None:
    context.rounding = max(context.rounding, _ROUNDING_STEPS * torch.finfo(dtype).eps)


def load_tokenizer(context: Context) -> Any:
    trust = context.options["trust_remote_code"]
    return check_tokenizer(transformers.AutoTokenizer.from_pretrained(context.path, trust_remote_code=trust))


def load_chat_processor(context: Context) -> Any:
    """Load an image-and-text model's processor, and give its chat template to its tokenizer."""
    trust = context.options["trust_remote_code"]
    processor = transformers.AutoProcessor.from_pretrained(context.path, trust_remote_code=trust)
    if not hasattr(processor, "image_processor"):
        raise BundleError(
            "the folder has no image processor; add it with `processor.save_pretrained(folder)`"
        )
    tokenizer = check_tokenizer(processor.tokenizer)
    tokenizer.chat_template = processor.chat_template or tokenizer.chat_template
    if not tokenizer.chat_template:
        raise BundleError(
            "this image-and-text model has no chat template, so messages cannot hold its pictures; use its "
            "instruction-tuned version, or wrap it with `impl: python`"
        )
    return processor


def check_tokenizer(tokenizer: Any) -> Any:
    if len(tokenizer) <= len(tokenizer.all_special_tokens) + 1:
        # transformers makes up an empty vocabulary, and every text would get the same answer.
        raise BundleError(folder.NO_TOKENIZER)
    return tokenizer


def ensure_pad_token(tokenizer: Any) -> None:
    """Give the tokenizer a pad token. Without one it refuses to pad, even a single text."""
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token


def context_length(model: Any) -> int | None:
    """Return the maximum number of tokens that the model has positions for, if its config says."""
    config = model.config.get_text_config()
    stated = (getattr(config, key, None) for key in _LENGTH_KEYS)
    length = next((value for value in stated if value and value > 0), None)
    for module in model.modules():
        table = getattr(module, "position_embeddings", None)
        pad = getattr(table, "padding_idx", None)
        if length and pad is not None and pad == getattr(module, "padding_idx", None):
            return int(length - pad - 1)  # RoBERTa and its kin count positions from after the pad id.
    return length


def text_limit(model: Any, stated: int | None) -> int:
    """Return a text's maximum length in tokens, given the limit `stated` by the tokenizer or the pooling.

    That may exceed the configuration's length, but only if the model computes positions, as against looking
    them up in a table.
    """
    parts = (*model.named_modules(), *model.named_buffers())
    has_table = any(name.rpartition(".")[2] in _POSITION_TABLES for name, _ in parts)
    has_table |= model.config.model_type == "mpt"  # It builds its table in each call.
    if stated and stated < UNLIMITED and not has_table:
        return stated
    return min(stated or UNLIMITED, context_length(model) or UNLIMITED)


def avoid_cudnn_attention() -> None:
    """Turn off cuDNN's attention kernel, for generation.

    On an H100 torch prefers that kernel, which builds a new plan for each key length.
    """
    torch.backends.cuda.enable_cudnn_sdp(False)


@contextmanager
def reporting_progress(model: Any, contexts: Sequence[Context]) -> Iterator[None]:
    """Report progress on these requests after each layer. On a CPU, one pass can outlast worker_timeout."""

    def report(*_: Any) -> None:
        for context in contexts:
            context.report_progress()

    with ExitStack() as hooks:
        if contexts:
            report()
            stacks = [module for module in model.modules() if isinstance(module, torch.nn.ModuleList)]
            for layer in (layer for stack in stacks for layer in stack.children()):
                hooks.enter_context(layer.register_forward_hook(report))
        yield


def load_causal(context: Context) -> tuple[Any, Any, int]:
    """Load a causal model. Return it, its tokenizer, and a sequence's maximum length in tokens."""
    model, _ = load("AutoModelForCausalLM", context)
    return model, load_tokenizer(context), sequence_limit(context_length(model), context)


def sequence_limit(own_limit: int | None, context: Context) -> int:
    """Return a causal model's maximum length in tokens, under the backend's options."""
    limits = (own_limit, context.options["max_length"], context.options["cache_tokens"])
    return min(limit for limit in limits if limit)


class _Int8Linear(torch.nn.Module):
    """A linear layer with int8 weights. Quantising activations too would make answers depend on the batch."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        super().__init__()
        scale = weight.float().abs().amax(dim=1).clamp(min=1e-12) / 127
        self.quantised_weight = torch.nn.Buffer((weight / scale[:, None]).round().to(torch.int8))
        self.scale = torch.nn.Buffer(scale.to(weight.dtype))
        self.bias = bias

    @property
    def weight(self) -> torch.Tensor:
        return self.quantised_weight * self.scale[:, None]

    def forward(self, values: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.linear(values, self.weight, self.bias)


def quantised(model: Any, context: Context) -> Any:
    """Return the model, with int8 linear layers if `options.int8` is set. The output head stays as it is."""
    if not context.options["int8"]:
        return model
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    for name in [name for name, _ in model.named_modules()]:
        layer = model.get_submodule(name)
        is_transposed = isinstance(layer, transformers.Conv1D)
        if layer is not head and (is_transposed or type(layer) is torch.nn.Linear):
            weight = layer.weight.detach()
            model.set_submodule(
                name, _Int8Linear(weight.T.contiguous() if is_transposed else weight, layer.bias)
            )
    return model


class _Dropped(torch.nn.Module):
    """Replaces a module listed in `options.drop_modules`, and raises if the model calls it."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self._name = name

    def forward(self, *_: Any, **__: Any) -> NoReturn:
        raise BundleError(f'the model needs "{self._name}", which options.drop_modules has removed')


def drop_modules(model: Any, names: Iterable[str]) -> None:
    known = [name for name, _ in model.named_modules() if name] if model is not None else []
    for name in sorted(names, reverse=True):  # Children before their parents.
        if name not in known:
            raise BundleError(
                unknown(
                    "module in options.drop_modules",
                    name,
                    [module for module in known if module.count(".") < 2],
                )
            )
        model.set_submodule(name, _Dropped(name))
    gc.collect()
