"""Embed text with a Hugging Face folder's ONNX weights, without torch. Pooling and normalisation only."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from backends.context import Context
from backends.errors import BundleError
from backends.language.embedding import Embedder, normalised
from backends.language.parameters import check_ids
from backends.language.planning import Planned
from backends.plugin import Bundle
from backends.runtimes import huggingface
from backends.tensor_runner import TensorRunner

_INPUTS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
_OUTPUTS = ("last_hidden_state", "token_embeddings")
_OLD_POOLING_KEYS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_POOLINGS = {
    "cls": lambda tokens: tokens[0],
    "lasttoken": lambda tokens: tokens[-1],
    "max": lambda tokens: tokens.max(axis=0),
    "mean": lambda tokens: tokens.mean(axis=0),
    "mean_sqrt_len_tokens": lambda tokens: tokens.sum(axis=0) / np.sqrt(len(tokens)),
}


def can_embed(bundle: Bundle, tensors: TensorRunner) -> bool:
    inputs = {spec.name for spec in tensors.inputs}
    takes_tokens = {"input_ids", "attention_mask"} <= inputs <= _INPUTS.keys()
    return (
        takes_tokens and "tokenizer.json" in bundle.files and any(s.name in _OUTPUTS for s in tensors.outputs)
    )


class OnnxEmbedder(Embedder):
    """Text is embedded. An object of named tensors still goes to the model as it is."""

    def __init__(self, bundle: Bundle, tensors: TensorRunner, context: Context) -> None:
        from tokenizers import Tokenizer

        def read(name: str) -> dict[str, Any]:
            return huggingface.read_json(bundle, name) if name in bundle.files else {}

        self._tensors = tensors
        self.inputs, self.outputs, self.batchable = tensors.inputs, tensors.outputs, tensors.batchable
        modules, options = _modules(bundle), context.options
        pooling = read(f"{modules.get('Pooling')}/config.json")
        self._poolings = [options["pooling"]] if options["pooling"] else _pooling_modes(pooling)
        self._normalise = "Normalize" in modules if options["normalize"] is None else options["normalize"]
        own, sentence = read("config_sentence_transformers.json"), read("sentence_bert_config.json")
        self.prompts, self.default_prompt = own.get("prompts") or {}, own.get("default_prompt_name")
        if pooling.get("include_prompt") is False and any(self.prompts.values()):
            raise _needs_torch("leaves its prompt out of the pooling")
        limits = (
            read("tokenizer_config.json").get("model_max_length"),
            read("config.json").get("max_position_embeddings"),
        )
        self.max_length = sentence.get("max_seq_length") or min(
            (int(each) for each in limits if each and each < 1e9), default=512
        )
        self._lower_case = sentence.get("do_lower_case", False)
        self._whole, self._cutting = (
            Tokenizer.from_file(str(bundle.path / "tokenizer.json")) for _ in range(2)
        )
        self._whole.no_truncation()
        self._whole.no_padding()
        self._cutting.enable_truncation(self.max_length)
        self._cutting.enable_padding(pad_id=read("config.json").get("pad_token_id") or 0)
        self.check_padding(context.rounding)
        self.preheat()

    def length(self, text: str) -> int:
        return len(self._whole.encode(text).ids)

    def decode(self, ids: list[int]) -> str:
        check_ids(ids, self._whole.get_vocab_size())
        return str(self._whole.decode(ids))

    def encode(self, values: list[Any], kind: Any) -> Any:
        texts = [self.prompts.get(kind, "") + text for text in values]
        encoded = self._cutting.encode_batch([text.lower() for text in texts] if self._lower_case else texts)
        feed = {
            spec.name: np.array([getattr(each, _INPUTS[spec.name]) for each in encoded], spec.dtype)
            for spec in self.inputs
        }
        outputs = self._tensors.run(feed)
        hidden = next(outputs[name] for name in _OUTPUTS if name in outputs).astype(np.float32)
        vectors = np.stack(
            [self._pool(rows[mask > 0]) for rows, mask in zip(hidden, feed["attention_mask"], strict=True)]
        )
        return normalised(vectors) if self._normalise else vectors

    def _pool(self, tokens: NDArray[Any]) -> NDArray[Any]:
        return np.concatenate([_POOLINGS[mode](tokens) for mode in self._poolings])

    def prepare(self, item: Any, context: Context) -> Any:
        prepare = self._tensors.prepare if isinstance(item, dict) else super().prepare
        return prepare(item, context)

    def predict(self, items: list[Any], contexts: list[Context]) -> list[Any]:
        texts = iter(super().predict([each for each in items if isinstance(each, Planned)], contexts))
        feeds = iter(self._tensors.predict([each for each in items if isinstance(each, dict)], contexts))
        return [next(feeds if isinstance(each, dict) else texts) for each in items]

    def finish(self, output: Any, context: Context) -> Any:
        return output if isinstance(output, dict) else super().finish(output, context)


def _modules(bundle: Bundle) -> dict[str, str]:
    """Each sentence-transformers module's folder, by its class."""
    listed = huggingface.read_any_json(bundle, "modules.json") if "modules.json" in bundle.files else []
    modules = {each["type"].rpartition(".")[2]: each["path"] for each in listed}
    if others := modules.keys() - {"Transformer", "Pooling", "Normalize"}:
        raise _needs_torch(f"has the module {', '.join(sorted(others))}")
    if "Pooling" in modules and f"{modules['Pooling']}/config.json" not in bundle.files:
        raise BundleError(f"modules.json names {modules['Pooling']}/config.json, which is missing")
    return modules


def _pooling_modes(config: dict[str, Any]) -> list[str]:
    modes = config.get("pooling_mode") or [mode for key, mode in _OLD_POOLING_KEYS.items() if config.get(key)]
    modes = [modes] if isinstance(modes, str) else modes or ["mean"]
    if others := set(modes) - _POOLINGS.keys():
        raise _needs_torch(f"pools by {', '.join(sorted(others))}")
    return list(modes)


def _needs_torch(reason: str) -> BundleError:
    return BundleError(
        f"this model {reason}, which the onnx runtime does not do, so its vectors would be wrong; import its "
        "safetensors weights, or set `task: tensors`"
    )
