"""Lay a peft adapter and its base model out as one Hugging Face folder. The client does this."""

import importlib.metadata
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.version import Version

from backends.errors import BundleError
from backends.huggingface import folder, trainer
from backends.huggingface.shapes import read_shapes
from backends.plugins.base import Bundle

MERGE_HINT = "merge it into its base with peft's merge_and_unload(), and save that to a new folder"
_KNOWN_GOOD = {"transformers": "5.25", "peft": "0.22"}
"""The first releases that gave peft's own answers for every kind of adapter that is served."""
# transformers leaves DoRA's magnitudes out, and never activates an aLoRA.
_ONLY_IN_PEFT = ("use_dora", "alora_invocation_tokens")
# Those known to give peft's own answers when transformers applies them.
_PEFT_TYPES = ("LORA", "IA3", "LOHA", "LOKR")
# These initialisations change the base's weights, by chance or by the training data, and peft saves neither.
_CHANGES_BASE = re.compile(r"pissa_niter_\d+|lora_ga|corda|astra")
BASE_KEY = "modelbay_adapter_base"
"""In the config.json of a folder whose base model was added to an adapter."""

# For each of peft's task types, how a fitting architecture's name ends. The first is the usual.
_ENDINGS = {
    "CAUSAL_LM": (*folder.CAUSAL_ENDINGS, "ForConditionalGeneration"),
    "SEQ_2_SEQ_LM": ("ForConditionalGeneration", "EncoderDecoderModel", "MTModel"),
    "SEQ_CLS": ("ForSequenceClassification",),
    "TOKEN_CLS": ("ForTokenClassification",),
    "QUESTION_ANS": ("ForQuestionAnswering",),
    "FEATURE_EXTRACTION": ("Model",),
}
_HEAD_NAME = re.compile(r"(For[A-Z]\w*|(With)?LMHeadModel|Model)$")
_LAST_LAYER = re.compile(
    r"base_model\.model\.(classifier|score|classification_head|logits_proj)(\.out_proj|\.\d+)?\.weight"
)
_LABEL_KEYS = ("id2label", "label2id", "num_labels", "_num_labels", "problem_type")
_TOKEN_KEYS = ("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id")

_TOKENIZER = re.compile(
    rf"{folder.VOCABULARY.pattern}|(tokenizer_config|special_tokens_map|added_tokens)\.json|merges\.txt"
)
_CHAT_TEMPLATE = re.compile(r"chat_template\.(jinja|json)|additional_chat_templates/.+")
_SENTENCE_TRANSFORMERS = re.compile(r"(modules|config_sentence_transformers|sentence_bert_config)\.json")
_NOT_INHERITED = re.compile(r"model\.ya?ml|handler\.py|inference\.py|README\.md|trainer_state\.json")


@dataclass(frozen=True)
class Adapter:
    """A folder that peft's `save_pretrained` wrote."""

    bundle: Bundle
    base: str
    """The base model's name on the Hub, or its folder."""
    revision: str | None
    task_type: str | None
    base_class: str | None
    """The class that was trained, which peft records if there is no task type."""
    label_count: int | None
    """The number of outputs of the classifier head that was saved with it."""


def read(bundle: Bundle) -> Adapter:
    """Raises `BundleError` for an adapter that could not be served, whatever its base."""
    config = folder.read_json(bundle, folder.ADAPTER_CONFIG)
    weights = next((name for name in folder.ADAPTER_WEIGHTS if name in bundle.files), None)
    if not config.get("peft_type"):
        raise BundleError(f"{folder.ADAPTER_CONFIG} has no peft_type; save the adapter with peft")
    if config["peft_type"] not in _PEFT_TYPES:
        raise BundleError(
            f"the adapter's peft_type is {config['peft_type']}, and only {', '.join(_PEFT_TYPES)} are "
            "served; load it with peft in a handler, or if its type allows, " + MERGE_HINT
        )
    refuse_features_of_peft(config)
    if problem := _changed_base(config):
        raise BundleError(problem)
    if not weights:
        raise BundleError(f"the folder has an incomplete adapter; add its {folder.ADAPTER_WEIGHTS[0]}")
    if not (base := _text(config, "base_model_name_or_path")):
        raise BundleError(
            f"the adapter names no base model; set base_model_name_or_path in {folder.ADAPTER_CONFIG}"
        )
    shapes = read_shapes(bundle.path / weights)
    return Adapter(
        bundle=bundle,
        base=base,
        revision=_text(config, "revision"),
        task_type=_text(config, "task_type"),
        base_class=_text(config.get("auto_mapping"), "base_model_class"),
        label_count=next((shapes[name][0] for name in shapes if _LAST_LAYER.fullmatch(name)), None),
    )


def _text(config: Any, key: str) -> str | None:
    return str(config[key]) if isinstance(config, dict) and config.get(key) else None


def _changed_base(config: Mapping[str, Any]) -> str | None:
    """What to do about an adapter that was trained on other weights than its base's, if it was."""
    initialisation = str(config.get("init_lora_weights"))
    if not _CHANGES_BASE.fullmatch(initialisation):
        return None
    return (
        f"the adapter's init_lora_weights is {initialisation}, which changed its base's weights in a way "
        "that loading cannot repeat; save it with peft's `path_initial_model_for_weight_conversion`, or if "
        f"the base holds the changed weights, set init_lora_weights to true in {folder.ADAPTER_CONFIG}"
    )


def refuse_features_of_peft(config: Mapping[str, Any]) -> None:
    if key := next(filter(config.get, _ONLY_IN_PEFT), None):
        raise BundleError(
            f"the folder's adapter has {key}, which only peft itself can run; load it in a handler, or "
            f"{MERGE_HINT}"
        )


def combine(adapter: Adapter, base: Bundle) -> dict[str, Path | bytes]:
    """The files of the bundle: the base's, the adapter's over them, and a config.json that fits both."""
    base_config = folder.read_config(base)
    config = _config(adapter, base_config)
    own = adapter.bundle
    left_out = [_NOT_INHERITED]
    # A tokenizer's files only work as a set, and a template in a file wins over one in its configuration.
    if any(map(folder.VOCABULARY.fullmatch, own.files)):
        left_out.append(_TOKENIZER)
    if _has_chat_template(own):
        left_out.append(_CHAT_TEMPLATE)
    if _has_other_head(config, base_config):
        left_out.append(_SENTENCE_TRANSFORMERS)  # They would make an embedder of a classifier.
    inherited = [file for file in base.files if not any(kind.fullmatch(file) for kind in left_out)]
    return {
        **{file: base.path / file for file in inherited},
        **{file: own.path / file for file in own.files},
        "config.json": json.dumps(config, indent=2).encode(),
        # Users edit it, and peft cannot read the byte order mark that some editors add.
        folder.ADAPTER_CONFIG: json.dumps(folder.read_json(own, folder.ADAPTER_CONFIG), indent=2).encode(),
    }


def _has_other_head(config: dict[str, Any], base: dict[str, Any]) -> bool:
    [architecture] = config["architectures"]
    is_same = [architecture] == base.get("architectures") and _label_count(config) == _label_count(base)
    return "For" in architecture and not is_same


def _label_count(config: dict[str, Any]) -> int:
    return len(config.get("id2label") or ()) or 2  # transformers leaves its default of two out.


def _has_chat_template(bundle: Bundle) -> bool:
    name = "tokenizer_config.json"
    settings = folder.read_json(bundle, name) if name in bundle.files else {}
    return bool(settings.get("chat_template")) or any(map(_CHAT_TEMPLATE.fullmatch, bundle.files))


def _config(adapter: Adapter, base: dict[str, Any]) -> dict[str, Any]:
    """The base's configuration, with the task, the labels and the special tokens that were trained."""
    own = folder.read_config(adapter.bundle)
    config = base | {"architectures": [_architecture(adapter, base)], BASE_KEY: adapter.base}
    config |= {key: own[key] for key in _TOKEN_KEYS if own.get(key) is not None}
    if own or adapter.label_count not in (None, _label_count(base)):
        config = {key: value for key, value in config.items() if key not in _LABEL_KEYS}
        config |= {key: own[key] for key in _LABEL_KEYS if own.get(key)}
    if adapter.label_count:
        names = config.setdefault("id2label", {str(n): f"LABEL_{n}" for n in range(adapter.label_count)})
        if len(names) != adapter.label_count:
            raise BundleError(
                f"the adapter's head has {adapter.label_count} outputs, but its config.json names "
                f"{len(names)} labels; save the configuration of the model that was trained"
            )
    return config


def _architecture(adapter: Adapter, base: dict[str, Any]) -> str:
    """A name that ends as the trained class's does. That says the task; `model_type` says the rest."""
    name = str((base.get("architectures") or [""])[0])
    if adapter.task_type not in _ENDINGS:
        return adapter.base_class or name
    endings = _ENDINGS[adapter.task_type]
    is_lm_head = name.endswith("LMHeadModel") and adapter.task_type != "CAUSAL_LM"
    if name.endswith(endings) and not is_lm_head:
        return name
    return _HEAD_NAME.sub("", name) + endings[0]


def warnings_about(bundle: Bundle) -> Iterator[str]:
    """Yield warnings about adapters that may not be applied as their author meant."""
    files = [file for file in bundle.having(folder.ADAPTER_CONFIG) if not trainer.is_training_state(file)]
    for file in files:
        if file.removesuffix(folder.ADAPTER_CONFIG) + "config.json" not in bundle.files:
            yield f"the adapter of {file} is not applied; move its files beside the model's config.json"
    if folder.ADAPTER_CONFIG in files:
        yield from _old_libraries()
    if folder.ADAPTER_CONFIG in files and BASE_KEY not in folder.read_config(bundle):
        if problem := _changed_base(folder.read_json(bundle, folder.ADAPTER_CONFIG)):
            yield problem
        yield (
            "the folder's adapter is applied on top of its weights; if they have it merged in already, set "
            "`options.apply_adapter: false`"
        )


def _old_libraries() -> Iterator[str]:
    for name, first in _KNOWN_GOOD.items():
        installed = next(iter(importlib.metadata.distributions(name=name)), None)
        if installed and Version(installed.version) < Version(first):
            yield (
                f"with {name} {installed.version}, some adapters give wrong answers; install {first} or later"
            )
