"""Build a model inside a worker, from the plugins and an assignment."""

import dataclasses
import difflib
import importlib.metadata
import inspect
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

import msgspec
from packaging.requirements import Requirement

from backends.catalog import Catalog
from backends.context import Context, apply_distro
from backends.errors import BundleError
from backends.messages import Assignment, Description
from backends.options import checked_options
from backends.pipeline import Pipeline
from backends.plugin import Bundle, Placement
from backends.runner import StreamingRunner

_HOOKS = ("preprocess", "postprocess")


def build(assignment: Assignment, catalog: Catalog, scratch: Path) -> Pipeline:
    _check_requirements(assignment.requires)
    runtime = catalog.runtime(assignment.impl)
    device_name, _, index = assignment.device.partition(":")
    device = catalog.device(device_name)
    for kind, provider in (("runtime", runtime), ("device", device)):
        if reason := provider.unavailable():
            raise BundleError(f"the {provider.name} {kind} is not available: {reason}")
    placement = Placement(index=int(index) if index else None, worker=assignment.worker, runtime=runtime.name)
    context = Context(
        path=Path(assignment.path),
        scratch=scratch,
        device=device.prepare(placement),
        threads=assignment.threads,
        impl=assignment.impl,
        task=assignment.task,
        options=checked_options(runtime, msgspec.json.decode(assignment.options)),
        backend_options=msgspec.json.decode(assignment.backend_options),
        labels=list(assignment.labels),
    )
    apply_distro(context, assignment.tuning.threshold, assignment.tuning.mapping)
    runner = runtime.load(Bundle(path=context.path, files=assignment.files, options=context.options), context)
    if handler := context.module("handler"):
        _check_hooks(handler)
    return Pipeline(runner, handler, context)


def describe(pipeline: Pipeline) -> Description:
    runner = pipeline.runner
    inputs, outputs = ([*map(dataclasses.asdict, specs)] for specs in (runner.inputs, runner.outputs))
    return Description(
        runner.task,
        pipeline.context.device,
        runner.batchable,
        inputs,
        outputs,
        dict(runner.facts),
        isinstance(runner, StreamingRunner),
        runner.batch_seconds,
        runner.most_at_once,
    )


def _check_hooks(handler: ModuleType) -> None:
    hooks = [name for name in _HOOKS if hasattr(handler, name)]
    for name in hooks:
        try:
            inspect.signature(getattr(handler, name)).bind("value", "context")
        except TypeError:
            raise BundleError(
                f"{name} in handler.py must take two arguments: a value and the context"
            ) from None
        except ValueError:  # A builtin, which names no arguments.
            continue
    for name in () if hooks or hasattr(handler, "Model") else vars(handler):
        if meant := difflib.get_close_matches(name.lower(), _HOOKS, n=1, cutoff=0.85):
            raise BundleError(f'nothing would call "{name}" in handler.py; did you mean "{meant[0]}"?')


def _check_requirements(requires: Iterable[str]) -> None:
    for requirement in map(Requirement, requires):
        if requirement.marker and not requirement.marker.evaluate():
            continue
        try:
            installed = importlib.metadata.version(requirement.name)
        except importlib.metadata.PackageNotFoundError:
            installed = None
        if installed is None or not requirement.specifier.contains(installed, prereleases=True):
            found = f"version {installed} is installed" if installed else "it is not installed"
            raise BundleError(f"the bundle requires {requirement}, but {found}: pip install '{requirement}'")
