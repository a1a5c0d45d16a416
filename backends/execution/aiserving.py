"""Run an AI-Serving bundle's pre_dataprocess.py and post_dataprocess.py around its runtime's runner.

What pre_dataprocess hands to the model, and what post_dataprocess gets as `infers`, differ by runtime, so
there is an adapter for each.
"""

import uuid
import weakref
from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
import numpy as np

from backends.errors import BundleError, InputError
from backends.media import decoding, pictures
from backends.plugins.context import Context
from backends.plugins.runner import Runner, TensorSpec


def adapt(runner: Runner, context: Context) -> Runner:
    runtime = context.impl.partition(".")[0]
    if runtime not in _ADAPTERS:
        raise BundleError(f"AI-Serving has no {runtime} runtime; take legacy_implhash out of model.yaml")
    return _ADAPTERS[runtime](runner, context)


class _Adapter(Runner):
    """A runner that wraps the runtime's own in the bundle's two functions. The `Pipeline` owns it."""

    batchable = False

    def __init__(self, runner: Any, context: Context) -> None:
        self._runner = runner
        self._options = context.options
        self._pre = _bundle_function(context, "pre_dataprocess")
        self._post = _bundle_function(context, "post_dataprocess")

    @abstractmethod
    def infer(self, prepared: Mapping[str, Any], context: Context) -> Any:
        """Run the model on what pre_dataprocess returned. The result is post_dataprocess's `infers`."""

    def prepare(self, item: Any, context: Context) -> Any:
        content = _content(item)
        pictures.check_size(content, context.max_image_pixels)
        path = context.scratch / uuid.uuid4().hex
        weakref.finalize(context, path.unlink, missing_ok=True)  # post_dataprocess may read it too.
        path.write_bytes(content)
        try:
            prepared = self._pre({"uuid": path.name, "path": str(path)})
        except Exception as error:
            if not (isinstance(error, ValueError) or _is_unreadable_picture(error)):
                raise
            raise InputError(str(error).replace(str(path), "input") or type(error).__name__) from error
        if prepared is None:
            raise InputError("pre_dataprocess could not use the input")
        context.passby = prepared.get("passby")
        return prepared

    def predict(self, items: list[Any], contexts: list[Context]) -> list[Any]:
        return [*map(self.infer, items, contexts)]

    def finish(self, output: Any, context: Context) -> Any:
        threshold = context.threshold if context.labels else []
        distro = {"labels": [*context.labels], "threshold": [*threshold], "mapping": [*context.mapping]}
        return self._post({"infers": output, "passby": context.passby, **distro})


class _Torch(_Adapter):
    def infer(self, prepared: Mapping[str, Any], context: Context) -> Any:
        import torch
        from torch.utils import _pytree as pytree

        def to_device(value: Any, device: Any) -> Any:
            return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), value)

        # The handlers were written for one device, so results go back to where the feed was.
        feed = prepared["feed_list"]
        feed_device = next((leaf.device for leaf in pytree.tree_leaves(feed) if torch.is_tensor(leaf)), "cpu")
        with torch.no_grad():  # Results of inference_mode could not be changed in place.
            return to_device(self._runner.model(to_device(feed, context.device)), feed_device)


class _TensorFlow(_Adapter):
    """Feeds the inputs in the order that modelext names them. It is the only adapter that batches."""

    def __init__(self, runner: Any, context: Context) -> None:
        super().__init__(runner, context)
        self.batchable = runner.batchable
        self._shared = {name.removesuffix(":0") for name in self._options["shared_inputs"]}

    def infer(self, prepared: Mapping[str, Any], context: Context) -> Any:
        return self.predict([prepared], [context])[0]

    def predict(self, items: list[Any], contexts: list[Context]) -> list[Any]:
        results = self._runner.run_all([self._feed(item["feed_list"]) for item in items])
        names = [name.removesuffix(":0") for name in self._options["outputs"]]
        return [[_without_batch_axis(result[name]) for name in names] for result in results]

    def _feed(self, values: Any) -> dict[str, Any]:
        specs = self._runner.inputs
        if len(values) < len(specs):
            raise BundleError(f"feed_list has {len(values)} entries, but modelext names {len(specs)} inputs")
        return {spec.name: self._array(value, spec) for spec, value in zip(specs, values, strict=False)}

    def _array(self, value: Any, spec: TensorSpec) -> Any:
        array = np.asarray(value, dtype=object if spec.dtype == "bytes" else spec.dtype)
        squeezed = array.squeeze() if spec.name in self._shared else array.squeeze()[None]
        # Squeezing also takes away axes that the model wants, such as a grey picture's one channel.
        for candidate in (squeezed, array, array[None]):
            if spec.shape and candidate.ndim == len(spec.shape):
                return candidate
        return squeezed


class _TensorFlowLite(_Adapter):
    def infer(self, prepared: Mapping[str, Any], context: Context) -> Any:
        feed = self._runner.prepare({self._runner.inputs[0].name: prepared["passby"]["shape"]}, context)
        return [output.squeeze() for output in self._runner.run(feed).values()]


class _TensorFlowServing(_Adapter):
    def infer(self, prepared: Mapping[str, Any], context: Context) -> Any:
        return self._runner.ask(prepared["feed_list"])


class _Rknn(_Adapter):
    def infer(self, prepared: Mapping[str, Any], context: Context) -> Any:
        return self._runner.infer(prepared["feed_list"])


_ADAPTERS: dict[str, Callable[[Runner, Context], Runner]] = {
    "torch": _Torch,
    "tensorflow": _TensorFlow,
    "tensorflow-lite": _TensorFlowLite,
    "tensorflow-serving": _TensorFlowServing,
    "rknn": _Rknn,
}


def _is_unreadable_picture(error: Exception) -> bool:
    """Whether Pillow refused a file as not a picture, or OpenCV failed after reading nothing from it."""
    return type(error).__name__ == "UnidentifiedImageError" or ".empty() in function" in str(error)


def _without_batch_axis(array: Any) -> Any:
    return array[0] if array.ndim else array


def _bundle_function(context: Context, name: str) -> Any:
    if not callable(function := getattr(context.module(name), name, None)):
        raise BundleError(f"an AI-Serving bundle needs {name}.py, with a function {name}")
    return function


def _content(item: Any) -> bytes:
    """A file's bytes as they came; text as UTF-8; any other value as JSON."""
    if isinstance(item, str):
        return decoding.data_url(item) or item.encode()
    return item if isinstance(item, bytes) else msgspec.json.encode(item)
