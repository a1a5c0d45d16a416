"""Start the engine that a causal model's options ask for."""

import importlib.util
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from backends.errors import BundleError
from backends.huggingface import models
from backends.language.generation import llama_like
from backends.language.generation.decoder import Decoder, PrefixCacheLimit
from backends.language.generation.openvino_engine.weights import TorchWeight, Weight
from backends.language.generation.pictures import PictureReader, can_pack_pictures
from backends.language.generation.torch_engine import matmul
from backends.language.generation.torch_engine.llama import LlamaDecoder
from backends.language.generation.torch_engine.trials import (
    choose_decoder,
    gives_own_logits,
    image_text_decoder,
)
from backends.language.trial_texts import TEXTS
from backends.plugins.context import Context

_TORCH_BLOCK_SIZE = 16
_MAX_TRIAL_TOKENS = 160
_MIN_KEPT_BYTES = 256 << 20
_INSTALL_ADVICE = "pip install 'modelbay[openvino]'"


@dataclass(frozen=True)
class Engine:
    """A causal model that is ready to run, with what its `Generator` needs to know of it."""

    decoder: Decoder
    tokenizer: Any
    generation_config: Any
    vocab_size: int
    max_length: int
    facts: dict[str, Any]
    model: Any = None
    """The torch module, if that is what runs."""
    picture_reader: PictureReader | None = None


def load_folder(context: Context, *, with_pictures: bool = False) -> Engine:
    """Load a Hugging Face folder: a causal model, or an image-and-text model `with_pictures`."""
    engine = context.options["engine"]
    int8 = context.options["precision"] == "int8"
    if engine == "onnx":
        raise BundleError("`engine: onnx` is for text encoders; text is generated on torch or openvino")
    if context.options["precision"] == "bfloat16":
        raise BundleError("`precision: bfloat16` is for text encoders; for generation, set `dtype: bfloat16`")
    if engine == "torch" or (engine == "auto" and not int8):
        if with_pictures:
            return _with_pictures(context)
        model, tokenizer, _ = models.load_causal(context)
        return on_torch(model, tokenizer, context)
    check_for_openvino(models.load_config(context), context)
    model = models.load_as_stored("AutoModelForCausalLM", context)
    if _has_adapter(model):
        raise _unsupported("it applies no adapter, unless that is merged into the weights", context)
    kinds = (torch.nn.Linear, torch.nn.Embedding)
    weights = {
        module: TorchWeight(module.weight.detach()) for module in model.modules() if isinstance(module, kinds)
    }
    return on_openvino(model, weights, models.load_tokenizer(context), context)


def on_torch(model: Any, tokenizer: Any, context: Context) -> Engine:
    if context.options["precision"] == "int8":
        raise BundleError("`precision: int8` runs on the openvino engine; leave options.engine out")
    max_length = models.sequence_limit(models.context_length(model), context)
    is_llama_like = (
        context.device == "cpu"
        and not _has_adapter(model)
        and not llama_like.unsupported_reason(model.config, max_length, context.options)
    )
    decoder = _torch_decoder(model, context, is_llama_like=is_llama_like)
    facts = {"engine": "torch", "engine_reason": _reason_for_torch(context, is_llama_like=is_llama_like)}
    vocab_size = len(model.get_input_embeddings().weight)
    return Engine(decoder, tokenizer, model.generation_config, vocab_size, max_length, facts, model)


def _with_pictures(context: Context) -> Engine:
    if context.options["precision"] == "int8":
        raise BundleError("`precision: int8` is not for image-and-text models; leave options.precision out")
    processor = models.load_chat_processor(context)
    model, _ = models.load("AutoModelForImageTextToText", context)
    matmul.speed_up(model, context.threads)
    decoder = None
    if can_pack_pictures(model):
        decoder = choose_decoder(model, _TORCH_BLOCK_SIZE, _prefix_cache_limit(model, context))
    if decoder is None or not decoder.packed:
        decoder = image_text_decoder(model)
    max_length = models.sequence_limit(models.context_length(model), context)
    facts = {"engine": "torch", "engine_reason": "the only engine for an image-and-text model"}
    vocab_size = len(model.get_input_embeddings().weight)
    reader = PictureReader(model, processor, max_length, packed=decoder.packed)
    return Engine(
        decoder, processor.tokenizer, model.generation_config, vocab_size, max_length, facts, model, reader
    )


def check_for_openvino(config: Any, context: Context) -> None:
    """Refuse what the engine cannot run, before any weights are read."""
    if context.device != "cpu":
        raise _unsupported("it is for the CPU, and this backend is on a GPU", context)
    max_length = models.sequence_limit(getattr(config, "max_position_embeddings", None), context)
    if reason := llama_like.unsupported_reason(config, max_length, context.options):
        raise _unsupported(reason, context)
    if not _is_openvino_installed():
        raise _unsupported(f"it needs `{_INSTALL_ADVICE}`", context)


def on_openvino(model: Any, weights: Mapping[Any, Weight], tokenizer: Any, context: Context) -> Engine:
    """`weights` has the matrix of each linear layer and of the embedding, by module."""
    from backends.language.generation.openvino_engine.conversion import convert

    vocab_size = model.config.vocab_size
    max_length = models.sequence_limit(model.config.max_position_embeddings, context)
    tokens = [token for token in tokenizer.encode(" ".join(TEXTS), verbose=False) if token < vocab_size]
    tokens = tokens[: min(max_length, _MAX_TRIAL_TOKENS)]
    decoder, agreement = convert(model, weights, tokens, context, _prefix_cache_limit(model, context))
    torch.set_num_threads(1)  # It is left with the sampling, and its idle threads would spin.
    facts: dict[str, Any] = {"engine": "openvino"}
    precision = "at the weights' own precision"
    if not all(weight.is_exact for weight in weights.values()):
        precision = "with some weights rounded to 8 bits"
    if context.options["precision"] == "int8":
        precision = "in int8"
        facts["int8_agreement"] = round(agreement, 3)
    facts["engine_reason"] = (
        f"{precision}; its likeliest token is the model's own at {agreement:.0%} of {len(tokens)} places"
    )
    print(f"The model runs on OpenVINO, {facts['engine_reason']}.", file=sys.stderr)
    return Engine(decoder, tokenizer, model.generation_config, vocab_size, max_length, facts)


def _torch_decoder(model: Any, context: Context, *, is_llama_like: bool) -> Decoder:
    sizes = (_TORCH_BLOCK_SIZE, _prefix_cache_limit(model, context))
    if is_llama_like and gives_own_logits(decoder := LlamaDecoder(model, *sizes, context.threads), model):
        return decoder
    matmul.speed_up(model, context.threads)
    return choose_decoder(model, *sizes)


def _reason_for_torch(context: Context, *, is_llama_like: bool) -> str:
    if context.options["engine"] == "torch":
        return "options.engine says so"
    if context.device != "cpu":
        return "the only engine for a GPU"
    if not is_llama_like:
        return "the default"
    after = "" if _is_openvino_installed() else f", after `{_INSTALL_ADVICE}`"
    return f"the default; the option `engine: openvino` suits this model{after}: it is faster, in more memory"


def _prefix_cache_limit(model: Any, context: Context) -> PrefixCacheLimit:
    """Kept prefixes may take about as much memory as the weights, but none under a memory limit."""
    if context.memory_limit:
        return PrefixCacheLimit()
    weights = sum(parameter.numel() for parameter in model.parameters())
    size = weights * (4 if context.device == "cpu" else model.dtype.itemsize)
    return PrefixCacheLimit(tokens=context.options["cache_tokens"], size=max(size, _MIN_KEPT_BYTES))


def _is_openvino_installed() -> bool:
    return importlib.util.find_spec("openvino") is not None


def _has_adapter(model: Any) -> bool:
    return bool(getattr(model, "peft_config", None))


def _unsupported(reason: str, context: Context) -> BundleError:
    way_out = "set `engine: torch`"
    if context.options["precision"] == "int8":
        way_out += " and leave options.precision out"
    return BundleError(f"the openvino engine cannot run this model: {reason}. To do without it, {way_out}")
