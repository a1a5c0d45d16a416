"""Load a GGUF file for generation. transformers reads its configuration and its tokenizer."""

import copy
from pathlib import Path
from typing import Any

import accelerate
import gguf
import torch
import transformers

from backends.errors import BundleError
from backends.huggingface import checkpoints, models
from backends.language.generation import engines
from backends.language.generation.openvino_engine.weights import Weight
from backends.language.generation.runner import Generator
from backends.plugins.context import Context
from backends.runtimes.gguf import tokenizer
from backends.runtimes.gguf.tensors import GgufWeight

_ROPE_FACTORS = "rope_freqs.weight"


def load(path: Path, context: Context) -> Generator:
    if context.task not in (None, "text-generation", "generation"):
        raise BundleError(f"a GGUF file is served for text-generation, not for {context.task}")
    torch.set_num_threads(context.threads)
    transformers.logging.disable_progress_bar()
    file = _File(path)
    if context.options["engine"] == "torch":
        engine = engines.on_torch(file.dequantised_model(context), file.tokenizer(), context)
    else:
        engines.check_for_openvino(file.config, context)
        engine = engines.on_openvino(*file.model_and_weights(), file.tokenizer(), context)
    return Generator(engine, context)


class _File:
    """An open GGUF file, while `load` reads it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            self._reader = gguf.GGUFReader(path)
        except (ValueError, IndexError, KeyError) as error:
            raise BundleError(f"the GGUF file is cut short or damaged ({error}); fetch it again") from None
        self._tensors = {tensor.name: tensor for tensor in self._reader.tensors}
        if (self._field("split.count") or 1) > 1:
            raise BundleError(
                "the file is one part of a model; join them all with `llama-gguf-split --merge`"
            )
        self._architecture = self._field("general.architecture")
        if (scaling := self._field(f"{self._architecture}.rope.scaling.type")) not in (None, "none"):
            raise BundleError(f"{scaling} rope scaling is not read from GGUF; serve the Hugging Face folder")
        head_size = self._field(f"{self._architecture}.attention.key_length")
        try:
            # AutoConfig would read the file twice, and a large vocabulary makes that slow.
            stated, _ = transformers.PreTrainedConfig.get_config_dict(path.parent, gguf_file=path.name)
            self.config = transformers.AutoConfig.for_model(**stated)
        except ValueError as error:
            raise BundleError(f"the GGUF file cannot be served: {error}") from None
        if head_size:
            self.config.head_dim = head_size
        if self._architecture == "llama":  # Mistral's too. llama.cpp gives them no window.
            self.config.sliding_window = None

    def tokenizer(self) -> Any:
        return tokenizer.load(self._path, self._field)

    def dequantised_model(self, context: Context) -> Any:
        dtype = context.options["dtype"]
        if dtype == "auto":
            dtype = "float32" if context.device == "cpu" else "bfloat16"
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            self._path.parent,
            gguf_file=self._path.name,
            config=copy.deepcopy(self.config),
            dtype=dtype,
            device_map=context.device,
            output_loading_info=True,
        )
        if report["missing_keys"]:
            raise checkpoints.missing_weights(sorted(report["missing_keys"]))
        self._scale_rope(model)
        models.allow_for_half_precision(model, context)
        return model

    def model_and_weights(self) -> tuple[Any, dict[Any, Weight]]:
        """Return a model that holds only its vectors, and its matrices by module."""
        with accelerate.init_empty_weights():
            model = transformers.AutoModelForCausalLM.from_config(self.config, dtype="float32").eval()
        architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == self._architecture)
        names = gguf.get_tensor_name_map(architecture, self.config.num_hidden_layers)
        unused = set(self._tensors) - {_ROPE_FACTORS}
        weights: dict[Any, Weight] = {}
        for name, parameter in [*model.named_parameters(remove_duplicate=False)]:
            stored_name = names.get_name(name, try_suffixes=(".weight", ".bias"))
            if name == "lm_head.weight" and self.config.tie_word_embeddings:
                stored_name = "token_embd.weight"
            weight = self._weight(stored_name or name, [*parameter.shape])
            unused.discard(stored_name)
            module_name, _, attribute = name.rpartition(".")
            module = model.get_submodule(module_name)
            if parameter.dim() == 2:
                weights[module] = weight
            else:
                setattr(module, attribute, torch.nn.Parameter(weight.dense()))
        if unused:
            raise BundleError(f"the GGUF file has the tensor {min(unused)}, for which the model has no place")
        self._scale_rope(model)
        return model, weights

    def _weight(self, name: str, shape: list[int]) -> GgufWeight:
        if name not in self._tensors:
            raise BundleError(
                f"the GGUF file lacks the tensor {name}, which a {self._architecture} model needs"
            )
        heads = {"attn_q": self.config.num_attention_heads, "attn_k": self.config.num_key_value_heads}
        paired_heads = heads.get(name.split(".")[-2]) if self._architecture == "llama" else None
        weight = GgufWeight(self._tensors[name], paired_heads)
        if weight.shape != shape:
            raise BundleError(
                f"the tensor {name} has shape {weight.shape}, but the file's header calls for {shape}"
            )
        return weight

    def _scale_rope(self, model: Any) -> None:
        """Llama 3.1 and later store their rope scaling as a tensor, which transformers does not read."""
        if _ROPE_FACTORS in self._tensors:
            frequencies = model.model.rotary_emb.inv_freq
            frequencies /= GgufWeight(self._tensors[_ROPE_FACTORS]).dense().to(frequencies.device)

    def _field(self, key: str) -> Any:
        field = self._reader.get_field(key)
        return field and field.contents()
