"""Embed text with a Hugging Face folder's ONNX weights, without torch.

The graph gives a text's vector itself, or else its tokens' vectors, which are pooled and normalised here.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from backends.errors import BundleError, is_out_of_memory
from backends.huggingface import folder
from backends.language.embedding.inputs import MODALITIES
from backends.language.embedding.planning import Planned
from backends.language.embedding.runner import Embedder, normalised
from backends.language.parameters import check_ids
from backends.plugins.base import Bundle
from backends.plugins.context import Context
from backends.plugins.runner import TensorSpec
from backends.tensors.runner import TensorRunner
from backends.tensors.shapes import compiles_each_shape, next_power_of_two
from backends.tensors.token_inputs import counts_positions_from_an_offset

_INPUTS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
_TOKEN_OUTPUTS = ("last_hidden_state", "token_embeddings")
# Not pooler_output: most encoders have one, and few were trained to embed with it.
_SENTENCE_OUTPUTS = ("sentence_embedding", "sentence_embeddings", "text_embeds")
_MIN_BUCKET_LENGTH = 16
_POSITIONS_FROM_ZERO = {"albert", "bert", "distilbert", "electra"}
_OLD_POOLING_KEYS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_POOLINGS: dict[str, Callable[[NDArray[Any]], NDArray[Any]]] = {
    "cls": lambda tokens: tokens[0],
    "lasttoken": lambda tokens: tokens[-1],
    "max": lambda tokens: tokens.max(axis=0),
    "mean": lambda tokens: tokens.mean(axis=0),
    "mean_sqrt_len_tokens": lambda tokens: tokens.sum(axis=0) / np.sqrt(len(tokens)),
}


def embedder_for(bundle: Bundle, tensors: TensorRunner, context: Context) -> Embedder | None:
    """Wrap the graph's runner in an embedder, or return None if the graph does not embed text.

    If the bundle's task asks for embeddings, such a graph is an error instead.
    """
    wants_embedding = context.task in folder.EMBEDDING_TASKS
    required = {spec.name for spec in tensors.inputs if spec.required}
    takes_text = "input_ids" in required and required <= _INPUTS.keys() and "tokenizer.json" in bundle.files
    output = _embedding_output(
        tensors.outputs, context, any_name=wants_embedding or "modules.json" in bundle.files
    )
    if not (takes_text and output):
        if wants_embedding:
            raise BundleError(
                "to embed text, the folder needs tokenizer.json, and the model must take input_ids and give "
                "last_hidden_state or sentence_embedding"
            )
        return None
    try:
        return OnnxEmbedder(bundle, tensors, output, context)
    except Exception as error:
        if wants_embedding or is_out_of_memory(error) or _is_plain_encoder(tensors):
            raise
        print(f"The model is served as tensors, as it cannot embed text: {error}", file=sys.stderr)
        return None


def _is_plain_encoder(tensors: TensorRunner) -> bool:
    """Whether the graph is plainly meant for embedding, so that a failure to do so is an error."""
    inputs, outputs = ({spec.name for spec in side} for side in (tensors.inputs, tensors.outputs))
    return {"input_ids", "attention_mask"} <= inputs <= _INPUTS.keys() and bool(outputs & {*_TOKEN_OUTPUTS})


def _embedding_output(
    outputs: Sequence[TensorSpec], context: Context, *, any_name: bool
) -> TensorSpec | None:
    """The output to embed with. `options.pooling` asks for the tokens' vectors, where there is a choice."""
    by_name = {spec.name: spec for spec in outputs}
    tokens = [name for name in _TOKEN_OUTPUTS if name in by_name]
    sentence = [*_SENTENCE_OUTPUTS]
    if tokens:
        sentence += [spec.name for spec in outputs if "embed" in spec.name and len(spec.shape or ()) == 2]
    names = (*tokens, *sentence) if context.options["pooling"] else (*sentence, *tokens)
    for name in names:
        if name in by_name:
            return by_name[name]
    return outputs[0] if any_name and len(outputs) == 1 and outputs[0].name != "logits" else None


class OnnxEmbedder(Embedder):
    """Embeds text with an ONNX graph, whose runner it owns. Named tensors and rows of ids pass through."""

    def __init__(self, bundle: Bundle, tensors: TensorRunner, output: TensorSpec, context: Context) -> None:
        from tokenizers import Tokenizer

        def read(name: str) -> dict[str, Any]:
            return folder.read_json(bundle, name) if name in bundle.files else {}

        self._tensors = tensors
        self._output = output.name
        self._context = context
        self.inputs = tensors.inputs
        self.outputs = tensors.outputs
        self.batchable = tensors.batchable
        is_pooled = output.name in _SENTENCE_OUTPUTS or len(output.shape or ()) == 2
        modules = _modules(bundle, may_have_dense=is_pooled)
        options = context.options
        pooling = read(f"{modules.get('Pooling')}/config.json")
        self._poolings: list[str] = []
        if is_pooled and options["pooling"]:
            raise BundleError("the graph gives no vectors of tokens to pool; leave options.pooling out")
        if not is_pooled:
            self._poolings = [options["pooling"]] if options["pooling"] else _pooling_modes(pooling)
        self._normalise = "Normalize" in modules if options["normalize"] is None else options["normalize"]
        prompt_config = read("config_sentence_transformers.json")
        text_config = read("sentence_bert_config.json")
        self.prompts = prompt_config.get("prompts") or {}
        self.default_prompt = prompt_config.get("default_prompt_name")
        if pooling.get("include_prompt") is False and any(self.prompts.values()):
            raise _needs_torch("leaves its prompt out of the pooling")
        limits = (
            read("tokenizer_config.json").get("model_max_length"),
            read("config.json").get("max_position_embeddings"),
        )
        self.max_length = text_config.get("max_seq_length") or min(
            (int(limit) for limit in limits if limit and limit < 1e9), default=512
        )
        if positions := _usable_positions(read("config.json"), context):
            self.max_length = min(self.max_length, positions)
        self._lower_case = text_config.get("do_lower_case", False)
        self._tokenizer, self._batch_tokenizer = (
            Tokenizer.from_file(str(bundle.path / "tokenizer.json")) for _ in range(2)
        )
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._batch_tokenizer.enable_truncation(self.max_length)
        self._pad_id = read("config.json").get("pad_token_id") or 0
        self._batch_tokenizer.enable_padding(pad_id=self._pad_id)
        self._buckets_shapes = False  # The check needs texts without padding to compare with.
        self.check_padding(context.rounding)
        self._buckets_shapes = self.batchable and compiles_each_shape(context.onnx_providers)
        self.preheat()
        if "Dense" in modules and not self._has_dense(read(f"{modules['Dense']}/config.json")):
            raise _needs_torch("has the module Dense")

    def _has_dense(self, dense: dict[str, Any]) -> bool:
        """Whether the graph includes the folder's Dense layer.

        The output's width shows that, unless the layer is square. Then it must differ from plain pooling.
        """
        if dense.get("out_features") != self._dimensions:
            return False
        if dense.get("in_features") != self._dimensions:
            return True
        outputs = self._run(self._batch_tokenizer.encode_batch([self.sample()]))
        tokens = next((outputs[name][0] for name in _TOKEN_OUTPUTS if name in outputs), None)
        if tokens is None:
            return False
        vector = normalised(outputs[self._output][0])
        return not any(
            np.allclose(normalised(pool(tokens)), vector, atol=0.01) for pool in _POOLINGS.values()
        )

    def token_count(self, text: str) -> int:
        return len(self._tokenizer.encode(text).ids)

    def decode(self, ids: list[int]) -> str:
        check_ids(ids, self._tokenizer.get_vocab_size())
        return str(self._tokenizer.decode(ids))

    def encode(self, values: list[Any], kind: Any) -> Any:
        texts = [self.prompts.get(kind, "") + text for text in values]
        encoded = self._batch_tokenizer.encode_batch(
            [text.lower() for text in texts] if self._lower_case else texts
        )
        if self._buckets_shapes:
            encoded = self._pad_to_bucket(encoded)
        vectors = self._run(encoded)[self._output].astype(np.float32)
        if vectors.ndim == 3:
            masks = np.array([encoding.attention_mask for encoding in encoded], bool)
            vectors = np.stack([self._pool(rows[mask]) for rows, mask in zip(vectors, masks, strict=True)])
        vectors = vectors[: len(values)]
        return normalised(vectors) if self._normalise else vectors

    def _run(self, encoded: list[Any]) -> dict[str, Any]:
        feed = {
            spec.name: np.array([getattr(text, _INPUTS[spec.name]) for text in encoded], spec.dtype)
            for spec in self.inputs
            if spec.name in _INPUTS
        }
        return self._tensors.run(self._tensors.prepare(feed, self._context))

    def _pad_to_bucket(self, encoded: list[Any]) -> list[Any]:
        """Pad length and batch size to powers of two, for providers that compile each shape."""
        length = next_power_of_two(max(len(encoded[0]), _MIN_BUCKET_LENGTH))
        for text in encoded:
            text.pad(min(length, self.max_length or length), pad_id=self._pad_id)
        return encoded + encoded[-1:] * (next_power_of_two(len(encoded)) - len(encoded))

    def _pool(self, tokens: NDArray[Any]) -> NDArray[Any]:
        return np.concatenate([_POOLINGS[mode](tokens) for mode in self._poolings])

    def prepare(self, item: Any, context: Context) -> Any:
        is_rows = isinstance(item, list) and bool(item) and isinstance(item[0], list)
        is_named_tensors = isinstance(item, dict) and item.keys().isdisjoint(MODALITIES)
        prepare = self._tensors.prepare if is_rows or is_named_tensors else super().prepare
        return prepare(item, context)

    def predict(self, items: list[Any], contexts: list[Context]) -> list[Any]:
        texts = iter(super().predict([item for item in items if isinstance(item, Planned)], contexts))
        feeds = iter(self._tensors.predict([item for item in items if isinstance(item, dict)], contexts))
        return [next(feeds if isinstance(item, dict) else texts) for item in items]

    def finish(self, output: Any, context: Context) -> Any:
        return output if isinstance(output, dict) else super().finish(output, context)


def _usable_positions(config: dict[str, Any], context: Context) -> int | None:
    """Return how many tokens the position table holds, for architectures known to have one."""
    size, model_type = config.get("max_position_embeddings"), config.get("model_type")
    if not size or config.get("position_embedding_type", "absolute") != "absolute":
        return None
    if counts_positions_from_an_offset(context):
        pad = config.get("pad_token_id")
        return int(size - (1 if pad is None else pad) - 1)
    return int(size) if model_type in _POSITIONS_FROM_ZERO else None


def _modules(bundle: Bundle, *, may_have_dense: bool) -> dict[str, str]:
    """Each sentence-transformers module's folder, by its class. A graph that pools may hold Dense too."""
    listed = folder.read_any_json(bundle, "modules.json") if "modules.json" in bundle.files else []
    modules = {module["type"].rpartition(".")[2]: module["path"] for module in listed}
    known = {"Transformer", "Pooling", "Normalize"}
    if may_have_dense:
        known.add("Dense")
    if others := modules.keys() - known:
        raise _needs_torch(f"has the module {', '.join(sorted(others))}")
    if "Pooling" in modules and f"{modules['Pooling']}/config.json" not in bundle.files:
        raise BundleError(f"modules.json names {modules['Pooling']}/config.json, which is missing")
    return modules


def _pooling_modes(config: dict[str, Any]) -> list[str]:
    modes = config.get("pooling_mode") or [mode for key, mode in _OLD_POOLING_KEYS.items() if config.get(key)]
    modes = [modes] if isinstance(modes, str) else (modes or ["mean"])
    if others := set(modes) - _POOLINGS.keys():
        raise _needs_torch(f"pools by {', '.join(sorted(others))}")
    return list(modes)


def _needs_torch(reason: str) -> BundleError:
    return BundleError(
        f"this model {reason}, which the onnx runtime does not do, so its vectors would be wrong; import its "
        "safetensors weights, or set `task: tensors`"
    )
