"""Build a model inside a worker, from the plugins and an assignment."""

import dataclasses
import difflib
import inspect
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import msgspec

from backends.environments.checking import check_requires
from backends.errors import BundleError
from backends.execution import aiserving
from backends.execution.failures import explain
from backends.execution.memory import MemoryManager
from backends.execution.outputs import to_json
from backends.execution.pipeline import HOOKS, Pipeline
from backends.media import pictures
from backends.messages import Assignment, Description, Placed
from backends.plugins import placing
from backends.plugins.base import Bundle, Device, Placement, Runtime
from backends.plugins.catalog import Catalog
from backends.plugins.context import Context, apply_distro
from backends.plugins.options import checked_options, checked_settings
from backends.plugins.runner import StreamingRunner


def build(
    assignment: Assignment, catalog: Catalog, scratch: Path, on_placed: Callable[[Placed], None] | None = None
) -> Pipeline:
    """Choose a device and load the model on it. `on_placed` is called between the two."""
    check_requires(assignment.requires)
    runtime = catalog.runtime(assignment.impl)
    placing.check(catalog, runtime, assignment.device.partition(":")[0])
    options = checked_options(runtime, msgspec.json.decode(assignment.options))
    bundle = Bundle(path=Path(assignment.path), files=assignment.files, options=options)
    device, device_name, placed = _prepare_device(assignment, catalog, runtime, bundle, scratch)
    if on_placed:
        on_placed(placed)
    context = Context(
        path=bundle.path,
        scratch=scratch,
        device=device_name,
        onnx_providers=list(device.onnx_providers),
        memory_limit=assignment.memory_limit,
        rounding=device.rounding,
        threads=assignment.threads,
        impl=assignment.impl,
        task=assignment.task,
        options=options,
        backend_options=msgspec.json.decode(assignment.backend_options),
        runtime_settings=checked_settings(runtime, msgspec.json.decode(assignment.runtime_settings)),
        max_image_pixels=assignment.media_limits.max_image_pixels,
        max_audio_seconds=assignment.media_limits.max_audio_seconds,
        max_video_seconds=assignment.media_limits.max_video_seconds,
        max_video_frames=assignment.media_limits.max_video_frames,
        labels=list(assignment.labels),
    )
    context._model_name = assignment.name
    apply_distro(context, assignment.distro.threshold, assignment.distro.mapping)
    if assignment.legacy or "handler.py" in bundle.files:
        pictures.limit_pillow(context.max_image_pixels)  # The bundle's code may open pictures itself.
    runner = runtime.load(bundle, context)
    if assignment.legacy:
        return Pipeline(aiserving.adapt(runner, context), None, context, MemoryManager(device))
    if runner._is_foreign:
        return Pipeline(runner, None, context, MemoryManager(device))
    if handler := context.module("handler"):
        _check_hooks(handler)
    return Pipeline(runner, handler, context, MemoryManager(device))


def _prepare_device(
    assignment: Assignment, catalog: Catalog, runtime: Runtime, bundle: Bundle, scratch: Path
) -> tuple[Device, str, Placed]:
    """Choose and set up a device. Returns it, its name for `context.device`, and a report for the server."""
    name, _, index = assignment.device.partition(":")
    placement = Placement(
        index=int(index) if index else None,
        worker=assignment.worker,
        runtime=runtime.name,
        by_name=name != "auto",
        libraries=runtime.libraries(bundle),
        options=bundle.options,
        memory_limit=assignment.memory_limit,
        strict_math=assignment.strict_math,
        scratch=scratch,
    )
    device, reason = placing.choose(catalog, runtime, name, placement)
    device_name = device.prepare(placement)
    if device.hardware:
        reason = f"{device.hardware}, {reason}"
    resident_limit = None if device.own_memory else assignment.memory_limit
    return device, device_name, Placed(device.label or device_name, reason, resident_limit)


def describe(pipeline: Pipeline, warning: str | None = None) -> Description:
    """Collect the loaded model's metadata for the server. A `warning` joins the runner's own."""
    runner = pipeline.runner
    facts = _sendable_facts(runner.facts)
    if warning:
        own = facts.get("warnings") or []
        facts["warnings"] = [*own, warning] if isinstance(own, list) else [own, warning]
    described = {
        "task": runner.task,
        "batchable": bool(runner.batchable),
        "inputs": [*map(dataclasses.asdict, runner.inputs)],
        "outputs": [*map(dataclasses.asdict, runner.outputs)],
        "facts": facts,
        "streams": isinstance(runner, StreamingRunner),
        "batch_seconds": runner.batch_seconds,
        "most_at_once": runner.most_at_once,
        "hooks": pipeline.hooks,
        "takes_turns": isinstance(runner, StreamingRunner) and bool(runner.takes_turns),
        "applies_distro": (runner._wrapped or runner)._applies_distro and "postprocess" not in pipeline.hooks,
    }
    try:
        description = msgspec.convert(
            {key: _sendable(value) for key, value in described.items()}, Description
        )
    except msgspec.ValidationError as error:
        raise BundleError(f"the runner has an attribute of the wrong type: {error}") from None
    return msgspec.structs.replace(description, protocol_hints=runner._protocol_hints)


def _sendable_facts(facts: Mapping[Any, Any]) -> dict[str, Any]:
    """The facts that can be serialised. They are only for display, so a bad one is logged and left out."""
    kept = {}
    for name, value in facts.items():
        try:
            kept[str(name)] = _sendable(value)
        except Exception as error:
            print(f'The fact "{name}" is left out: {explain(error)}', file=sys.stderr)
    return kept


def _sendable(value: Any) -> Any:
    """Convert a value to one that both msgpack and JSON can hold. NumPy's types become plain ones."""
    try:
        received = msgspec.msgpack.decode(msgspec.msgpack.encode(value))
        msgspec.json.encode(received)
    except (TypeError, OverflowError):
        received = msgspec.msgpack.decode(msgspec.msgpack.encode(msgspec.json.decode(to_json(value))))
    return received


def _check_hooks(handler: ModuleType) -> None:
    """Refuse a hook with the wrong signature, or a handler whose only hook seems to be misspelt."""
    hooks = [name for name in HOOKS if hasattr(handler, name)]
    for name in hooks:
        try:
            inspect.signature(getattr(handler, name)).bind("value", "context")
        except TypeError:
            raise BundleError(
                f"{name} in handler.py must take two arguments: a value and the context"
            ) from None
        except ValueError:  # A builtin, which has no signature to inspect.
            continue
    if hooks or hasattr(handler, "Model"):
        return
    for name in vars(handler):
        if meant := difflib.get_close_matches(name.lower(), HOOKS, n=1, cutoff=0.85):
            raise BundleError(f'nothing would call "{name}" in handler.py; did you mean "{meant[0]}"?')
