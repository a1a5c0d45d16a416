"""Serve an ONNX or TorchScript model under its config's names and shapes, as well as under its own.

A request that the model takes as it is gets the answer that it would get without a config. The config
serves the other requests, and adds its names for the outputs on /v2.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np

from backends.errors import InputError, is_out_of_memory
from backends.execution.outputs import chosen_tensors
from backends.execution.pipeline import decode_item
from backends.messages import Call, Item, ProtocolHints
from backends.plugins.base import Bundle
from backends.plugins.context import Context
from backends.plugins.encoded import Encoded
from backends.plugins.runner import Runner
from backends.tensors import binary
from backends.tensors.conversion import Outputs, Tensors
from backends.tensors.grouping import halves
from backends.tensors.runner import TensorRunner
from backends.triton_folders import layout
from backends.triton_folders.config import Config, completed
from backends.triton_folders.model_folder import ModelFolder, unused_config
from backends.triton_folders.signature import Signature, protocol_hints

_HANDLERS = ("handler.py", "pre_dataprocess.py")


@dataclass(frozen=True)
class Binding:
    """How a config's tensors map to a model's."""

    backend: str
    config: Config
    """With what the model has filled in."""
    runner: TensorRunner
    """Takes and gives the config's names, in the shapes that the model sees."""
    own_names: Mapping[str, str]
    """For each of the config's outputs, what the model's own runner calls it, if that has such a tensor."""
    is_equivalent: bool
    """Whether the two runners pass the model the same values, given the same arrays."""
    input_aliases: dict[str, str] = field(default_factory=dict)
    """As in `ProtocolHints`."""


def configured(
    runner: Runner,
    folder: ModelFolder,
    bundle: Bundle,
    context: Context,
    bind: Callable[[TensorRunner, Config, Context], Binding],
) -> Runner:
    """Wrap a runner in its folder's config, if it has one. `bind` raises `BundleError` if they do not fit."""
    warnings = [*folder.warnings]
    if folder.config:
        if handler := next((file for file in _HANDLERS if file in bundle.files), None):
            warnings.append(f"the inputs and outputs in {layout.CONFIG} are ignored, as there is a {handler}")
        elif isinstance(runner, TensorRunner):
            try:
                binding = bind(runner, folder.config, context)
                runner = ConfiguredRunner(runner, binding, _hints(binding, bundle, context), folder)
                warnings += runner.warnings()
            except Exception as error:
                if not folder.is_plain_bundle or is_out_of_memory(error):
                    raise
                warnings.append(unused_config(error))
    if warnings:
        runner.facts = {**runner.facts, "warnings": [*runner.facts.get("warnings", ()), *warnings]}
    return runner


def _hints(binding: Binding, bundle: Bundle, context: Context) -> ProtocolHints:
    config = completed(binding.config, name="model", backend=binding.backend, device=context.device)
    config.pop("model_transaction_policy", None)  # These models give one response, whatever it says.
    return msgspec.structs.replace(protocol_hints(config, bundle), input_aliases=binding.input_aliases)


class _Request(msgspec.Struct):
    """One request's feeds, for the model's own runner and for the config's. It has at least one."""

    own: Tensors | None
    configured: Tensors | None
    call: Call


class _Result(msgspec.Struct):
    own: dict[str, Any] | None
    configured: dict[str, Any] | None


class ConfiguredRunner(Runner):
    """Holds a model's own runner and the config's, and picks for each request. One worker owns it."""

    _is_foreign = True

    def __init__(
        self, own: TensorRunner, binding: Binding, hints: ProtocolHints, folder: ModelFolder
    ) -> None:
        self._own = self._wrapped = own
        self._binding = binding
        self._signature = signature = Signature(binding.config)
        self._protocol_hints = hints
        self._prefers_own = folder.is_plain_bundle
        reshapes_inputs = any(tensor.reshape is not None for tensor in signature.inputs.values())
        self._needs_one_run = binding.is_equivalent and not reshapes_inputs
        self._config_only_names = signature.outputs.keys() - set(binding.own_names.values())
        self.inputs = signature.input_specs
        self.outputs = signature.output_specs
        self.task = own.task
        self.facts = own.facts
        self.parameters = own.parameters
        self.batchable = own.batchable or binding.runner.batchable

    def warnings(self) -> list[str]:
        kept = [
            f'"{name}"'
            for name, tensor in self._signature.outputs.items()
            if tensor.reshape not in (None, tensor.shape) and name not in self._config_only_names
        ]
        if not (kept and self._prefers_own and self._needs_one_run):
            return []
        return [
            f"the reshape of {', '.join(kept)} in {layout.CONFIG} is not applied to requests that the model "
            "takes as they are: those get the model's own shape"
        ]

    def prepare(self, item: Item, context: Context) -> _Request:
        assert context._call
        call = context._call
        value = decode_item(item)
        try:
            own = self._own.prepare(value, context)
        except InputError:
            if not self._is_meant_for_config(value):
                raise
            return _Request(None, self._configured_feed(item, value, context), call)
        request = _Request(own, None, call)
        if not self._needs_one_run:
            with suppress(InputError):
                request.configured = self._configured_feed(item, value, context)
                if call.outputs and self._config_only_names.issuperset(call.outputs):
                    request.own = None
        return request

    def predict(self, items: list[_Request], contexts: list[Context]) -> list[_Result | Exception]:
        feeds = {position: item.own for position, item in enumerate(items) if item.own is not None}
        own = _run(self._own, feeds, contexts)
        feeds = {
            position: item.configured
            for position, item in enumerate(items)
            if item.configured is not None
            and (item.call.outputs is not None or not isinstance(own.get(position), dict))
        }
        by_config = _run(self._binding.runner, feeds, contexts)
        return [
            self._result(item, own.get(position), by_config.get(position), contexts[position])
            for position, item in enumerate(items)
        ]

    def finish(self, output: _Result, context: Context) -> Any:
        assert context._call
        if context._call.outputs is None:
            if output.own is not None:
                return self._own.finish(output.own, context)
            return self._config_outputs(output)
        own, by_config = _tensors(output.own or {}), self._config_outputs(output)
        added = {name: array for name, array in by_config.items() if name not in own}
        answer = Outputs()
        answer.tensors = added | own if self._prefers_own else added | own | by_config
        arrays, non_finite = chosen_tensors(answer, context._call.outputs)
        if not arrays:
            return answer
        declared = [*self._own.outputs, *(spec for spec in self.outputs if spec.name in added)]
        tensors, content = binary.pack(arrays, declared)
        return Encoded(content, tensors, non_finite=non_finite)

    def _result(self, request: _Request, own: Any, by_config: Any, context: Context) -> _Result | Exception:
        """Keep the runs that succeeded. If none did, the config's error tells more than the model's."""
        if isinstance(own, dict) or isinstance(by_config, dict):
            return _Result(*(run if isinstance(run, dict) else None for run in (own, by_config)))
        if by_config is None and self._is_meant_for_config(value := decode_item(request.call.item)):
            try:
                self._configured_feed(request.call.item, value, context)
            except InputError as complaint:
                return complaint
        error: Exception = own if by_config is None else by_config
        return error

    def _is_meant_for_config(self, value: Any) -> bool:
        """Whether the config's complaint would help more than the model's own."""
        if not isinstance(value, Mapping):
            return isinstance(value, list | np.ndarray)
        own_names = {spec.name for spec in self._own.inputs}
        return value.keys() <= self._signature.inputs.keys() or not value.keys() <= own_names

    def _configured_feed(self, item: Item, value: Any, context: Context) -> Tensors:
        return self._binding.runner.prepare(self._signature.checked_inputs(item, value), context)

    def _config_outputs(self, result: _Result) -> Tensors:
        if result.configured is not None:
            tensors, names = _tensors(result.configured), {name: name for name in self._signature.outputs}
        else:
            tensors, names = _tensors(result.own or {}), dict(self._binding.own_names)
        return self._signature.restore({name: tensors[key] for name, key in names.items() if key in tensors})


def _run(runner: TensorRunner, feeds: Mapping[int, Tensors], contexts: Sequence[Context]) -> dict[int, Any]:
    """Each feed's outputs or exception. A batch that fails is halved here, so the other runner's is not."""
    positions = [*feeds]
    if not positions:
        return {}
    try:
        results = runner.predict([*feeds.values()], [contexts[position] for position in positions])
        return dict(zip(positions, results, strict=True))
    except Exception as error:
        if is_out_of_memory(error):
            raise
        if len(positions) == 1:
            return {positions[0]: error}
    retried: dict[int, Any] = {}
    for half in halves(positions):
        retried |= _run(runner, {position: feeds[position] for position in half}, contexts)
    return retried


def _tensors(outputs: dict[str, Any]) -> dict[str, Any]:
    tensors = outputs.tensors if isinstance(outputs, Outputs) else None
    return outputs if tensors is None else dict(tensors)
