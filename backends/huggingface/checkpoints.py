"""Make sure that a loaded model has exactly its folder's weights: none random, and no adapter left out.

transformers fills missing weights with random values, and applies an adapter only if peft is installed.
Libraries built on it, such as sentence-transformers, pass neither fact on. So whichever of them loads the
model, its calls to `from_pretrained` are intercepted here.
"""

import importlib.util
import json
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter
from pathlib import Path
from typing import Any, TypeVar

import torch
import transformers

from backends.errors import BundleError
from backends.huggingface.adapters import BASE_KEY, MERGE_HINT, refuse_features_of_peft
from backends.huggingface.folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from backends.plugins.context import Context

T = TypeVar("T")
_Mismatch = tuple[str, Sequence[int], Sequence[int]]
"""A weight's name, its shape in the file, and the shape that the model needs."""

# What peft adds to a weight's name in its file.
_WRAPPERS = re.compile(r"^base_model\.model\.|\.token_adapter|\.base_layer")
_UNUSED_WHEN_SERVING = ("masked_spec_embed", "mask_token", "num_batches_tracked")


def load(
    loader: Callable[[str], T], context: Context, *, may_lack: tuple[str, ...] = ()
) -> tuple[T, list[str]]:
    """Call `loader` with the folder's path, apply the folder's adapter, and refuse missing weights.

    Weights under the prefixes `may_lack` are set to NaN instead, and their names are returned too.
    """
    root = _without_adapters(context)

    def apply_adapter(model: Any, folder: Path) -> list[str]:
        if not (context.options["apply_adapter"] and folder.is_relative_to(root)):
            return []
        return _apply_adapter(model, context.path / folder.relative_to(root))

    return _load_checked(lambda: loader(str(root)), apply_adapter, may_lack)


def load_by_own_code(loader: Callable[[str], T], context: Context) -> T:
    """Like `load`, for a folder's own loading code, which sees the adapter and applies it itself."""
    if context.options["apply_adapter"]:
        _check_adapter(context.path)
    loaded, _ = _load_checked(lambda: loader(str(context.path)), lambda *_: [], ("pooler.",))
    return loaded


def unset_weights(model: Any) -> list[str]:
    """Return the names of the weights that `load` allowed to be missing, and filled with NaN."""
    parameters = model.named_parameters() if isinstance(model, torch.nn.Module) else ()
    return [name for name, weight in parameters if not weight.is_meta and _is_unset(weight)]


def missing_weights(names: Sequence[str]) -> BundleError:
    more = f" and {len(names) - 10} more" if len(names) > 10 else ""
    return BundleError(
        f"the checkpoint has no weights for {', '.join(names[:10])}{more}, so its answers would be random; "
        "it was not trained for this task, or its weights were saved under other names"
    )


def _load_checked(
    loader: Callable[[], T], apply_adapter: Callable[[Any, Path], list[str]], may_lack: tuple[str, ...]
) -> tuple[T, list[str]]:
    """Call `loader`, and raise if a model that it loads lacks weights outside the prefixes `may_lack`."""
    absent: list[tuple[Any, str]] = []

    def after_load(model: Any, folder: Path, names: list[str], mismatches: Collection[_Mismatch]) -> None:
        # NaN shows later whether something else has filled a weight in, as an adapter's head does.
        _fill_with_nan(model, names)
        adapter_names = apply_adapter(model, folder)
        _fill_with_nan(model, adapter_names)
        _refuse_mismatched_shapes([weight for weight in mismatches if _is_still_missing(model, weight[0])])
        absent.extend((model, name) for name in (*names, *adapter_names))

    with _after_from_pretrained(after_load):
        loaded = loader()
    missing = sorted(name for model, name in absent if _is_still_missing(model, name))
    if needed := [name for name in missing if not name.startswith(may_lack)]:
        raise missing_weights(needed)
    return loaded, missing


@contextmanager
def _after_from_pretrained(
    callback: Callable[[Any, Path, list[str], list[_Mismatch]], None],
) -> Iterator[None]:
    """Patch `from_pretrained` to call `callback` after each load.

    It gets the model, its folder, the weights that were not loaded, and those of them whose shape was wrong
    though the caller did not allow that.
    """
    original = vars(transformers.PreTrainedModel)["from_pretrained"]

    def from_pretrained(cls: type, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        wants_report = kwargs.pop("output_loading_info", False)
        allows_mismatches = kwargs.get("ignore_mismatched_sizes", False)
        kwargs |= {"output_loading_info": True, "ignore_mismatched_sizes": True}
        model, report = original.__func__(cls, pretrained_model_name_or_path, *args, **kwargs)
        mismatches = [*report["mismatched_keys"]]
        folder = Path(str(pretrained_model_name_or_path), kwargs.get("subfolder") or "")
        missing = [name for name in report["missing_keys"] if not name.endswith(_UNUSED_WHEN_SERVING)]
        missing += [name for name, _, _ in mismatches]
        callback(model, folder, missing, [] if allows_mismatches else mismatches)
        return (model, report) if wants_report else model

    transformers.PreTrainedModel.from_pretrained = classmethod(from_pretrained)
    try:
        yield
    finally:
        transformers.PreTrainedModel.from_pretrained = original


def _refuse_mismatched_shapes(mismatches: Collection[_Mismatch]) -> None:
    """Raise if a saved weight has the wrong shape. transformers' own error does not name it."""
    if mismatches:
        name, saved, needed = min(mismatches)
        raise BundleError(
            f"the weight {name} has shape {[*saved]}, but config.json calls for {[*needed]}; save the "
            "configuration of the model that was trained"
        )


def _fill_with_nan(model: Any, names: Sequence[str]) -> None:
    for name in names:
        weight = attrgetter(name)(model)
        if weight.is_floating_point():
            weight.data.fill_(torch.nan)


def _is_unset(weight: torch.Tensor) -> bool:
    return bool(weight.numel() and weight[(0,) * weight.dim()].isnan())


def _is_still_missing(model: Any, name: str) -> bool:
    try:
        weight = attrgetter(name)(model)
    except AttributeError:  # The loader has removed that part.
        return False
    return weight.is_meta or not weight.is_floating_point() or _is_unset(weight)


def _without_adapters(context: Context) -> Path:
    """The bundle's folder, or a copy made of links if it has an adapter to hide.

    Given an adapter, transformers reports only on that one's weights, and sentence-transformers looks for
    the base model on the Hub.
    """
    if not any(context.path.rglob(ADAPTER_CONFIG)):
        return context.path
    if (context.path / ADAPTER_CONFIG).exists() and not (context.path / "config.json").exists():
        raise BundleError(f"the folder has an adapter without its base model; {MERGE_HINT}")
    copy = context.scratch / "base-model"
    for file in context.path.rglob("*"):
        link = copy / file.relative_to(context.path)
        if file.is_file() and file.name != ADAPTER_CONFIG:
            link.parent.mkdir(parents=True, exist_ok=True)
            link.unlink(missing_ok=True)
            link.symlink_to(file)
    return copy


def _check_adapter(folder: Path) -> bool:
    """Whether the folder has an adapter. Raises if it has one that cannot be applied."""
    has_config = (folder / ADAPTER_CONFIG).exists()
    has_weights = any((folder / name).exists() for name in ADAPTER_WEIGHTS)
    if has_config != has_weights:
        absent = ADAPTER_WEIGHTS[0] if has_config else ADAPTER_CONFIG
        raise BundleError(
            f"the folder has an incomplete adapter; add its {absent}. If the weights have the adapter "
            "merged in already, set `options.apply_adapter: false`"
        )
    if has_config and not importlib.util.find_spec("peft"):
        raise BundleError(f"the folder has an adapter, which needs `pip install peft`; or {MERGE_HINT}")
    return has_config


def _apply_adapter(model: Any, folder: Path) -> list[str]:
    """Load the folder's adapter, if any. Return the weights that its config needs and its file lacks."""
    if not _check_adapter(folder):
        return []
    try:
        refuse_features_of_peft(json.loads((folder / ADAPTER_CONFIG).read_bytes()))
        _fit_vocabulary(model, folder)
        is_safetensors = (folder / ADAPTER_WEIGHTS[0]).exists()
        report = model.load_adapter(str(folder), ignore_mismatched_sizes=True, use_safetensors=is_safetensors)
    except (ValueError, TypeError) as error:
        raise BundleError(f"the folder's adapter cannot be applied ({error}); {MERGE_HINT}") from None
    _refuse_mismatched_shapes(report.mismatched_keys)
    # peft saves spare copies of embeddings and heads, so only the numbered layers' weights count.
    unplaced = [name for name in report.unexpected_keys if re.search(r"\.\d+\.", name)]
    if unplaced and hasattr(model.config, BASE_KEY):
        raise BundleError(
            f"the adapter's weight {min(unplaced)} has no place in {type(model).__name__}; check "
            f"base_model_name_or_path and task_type in {ADAPTER_CONFIG}"
        )
    return [*report.missing_keys]


def _fit_vocabulary(model: Any, folder: Path) -> None:
    """Resize the embeddings as they were for training, if the adapter holds ones of another size."""
    import peft

    try:
        inputs = model.get_input_embeddings()
    except NotImplementedError:
        return
    if not isinstance(inputs, torch.nn.Embedding):
        return
    weights = peft.load_peft_weights(str(folder), device="cpu")
    saved = {_WRAPPERS.sub("", name): weight for name, weight in weights.items()}
    names = {module: f"{name}.weight" for name, module in model.named_modules()}
    trained = saved.get(names[inputs])
    if trained is None or len(trained) == inputs.num_embeddings:
        return
    outputs = model.get_output_embeddings()
    if outputs is not None and outputs.weight is not inputs.weight and names[outputs] not in saved:
        raise missing_weights([f"the added tokens in {names[outputs]}"])
    old_size = inputs.num_embeddings
    resized = model.resize_token_embeddings(len(trained), mean_resizing=False)
    resized.weight.data[old_size:] = trained[old_size:]  # For the layers that are tied to it.
