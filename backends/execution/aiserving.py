"""Run an AI-Serving bundle's pre_dataprocess.py and post_dataprocess.py around its runtime's runner.

Each impl has its own idea of what the first hands to the model, and of what the second gets as `infers`.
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
    batchable = False

    def __init__(self, runner: Any, context: Context) -> None:
        self._runner, self._options = runner, context.options
        self._pre, self._post = (_function(context, name) for name in ("pre_dataprocess", "post_dataprocess"))

    @abstractmethod
    def infer(self, prepared: Mapping[str, Any], context: Context) -> Any:
        """`infers`, from what pre_dataprocess returned."""

    def prepare(self, item: Any, context: Context) -> Any:
        content = _content(item)
        pictures.check_size(content, context.max_image_pixels)
        path = context.scratch / uuid.uuid4().hex
        weakref.finalize(context, path.unlink, missing_ok=True)  # post_dataprocess may read it too.
        path.write_bytes(content)
        try:
            prepared = self._pre({"uuid": path.name, "path": str(path)})
        except Exception as error:
            # What Pillow raises for a file that is no picture, and OpenCV once it has read none.
            no_picture = type(error).__name__ == "UnidentifiedImageError" or ".empty() in function" in str(
                error
            )
            if not (isinstance(error, ValueError) or no_picture):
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

        def moved(value: Any, device: Any) -> Any:
            return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), value)

        # The handlers were written for one device, so results go back to where the feed was.
        feed = prepared["feed_list"]
        home = next((each.device for each in pytree.tree_leaves(feed) if torch.is_tensor(each)), "cpu")
        with torch.no_grad():  # Results of inference_mode could not be changed in place.
            return moved(self._runner.model(moved(feed, context.device)), home)


class _TensorFlow(_Adapter):
    def __init__(self, runner: Any, context: Context) -> None:
        super().__init__(runner, context)
        self.batchable = runner.batchable
        self._shared = {name.removesuffix(":0") for name in self._options["shared_inputs"]}

    def infer(self, prepared: Mapping[str, Any], context: Context) -> Any:
        return self.predict([prepared], [context])[0]

    def predict(self, items: list[Any], contexts: list[Context]) -> list[Any]:
        results = self._runner.run_all([self._feed(each["feed_list"]) for each in items])
        names = [name.removesuffix(":0") for name in self._options["outputs"]]
        return [[each[name][0] if each[name].ndim else each[name] for name in names] for each in results]

    def _feed(self, values: Any) -> dict[str, Any]:
        specs = self._runner.inputs
        if len(values) < len(specs):
            raise BundleError(f"feed_list has {len(values)} entries, but modelext names {len(specs)} inputs")
        return {spec.name: self._array(value, spec) for spec, value in zip(specs, values, strict=False)}

    def _array(self, value: Any, spec: TensorSpec) -> Any:
        array = np.asarray(value, dtype=object if spec.dtype == "bytes" else spec.dtype)
        usual = array.squeeze() if spec.name in self._shared else array.squeeze()[None]
        # Squeezing also takes away axes that the model wants, such as a grey picture's one channel.
        fitting = (
            each for each in (usual, array, array[None]) if spec.shape and each.ndim == len(spec.shape)
        )
        return next(fitting, usual)


class _Lite(_Adapter):
    def infer(self, prepared: Mapping[str, Any], context: Context) -> Any:
        feed = self._runner.prepare({self._runner.inputs[0].name: prepared["passby"]["shape"]}, context)
        return [each.squeeze() for each in self._runner.run(feed).values()]


class _Serving(_Adapter):
    def infer(self, prepared: Mapping[str, Any], context: Context) -> Any:
        return self._runner.ask(prepared["feed_list"])


class _Rknn(_Adapter):
    def infer(self, prepared: Mapping[str, Any], context: Context) -> Any:
        return self._runner.infer(prepared["feed_list"])


_ADAPTERS: dict[str, Callable[[Runner, Context], Runner]] = {
    "torch": _Torch,
    "tensorflow": _TensorFlow,
    "tensorflow-lite": _Lite,
    "tensorflow-serving": _Serving,
    "rknn": _Rknn,
}


def _function(context: Context, name: str) -> Any:
    if not callable(function := getattr(context.module(name), name, None)):
        raise BundleError(f"an AI-Serving bundle needs {name}.py, with a function {name}")
    return function


def _content(item: Any) -> bytes:
    """A file's bytes as they came; text as UTF-8; any other value as JSON."""
    if isinstance(item, str):
        return decoding.data_url(item) or item.encode()
    return item if isinstance(item, bytes) else msgspec.json.encode(item)
