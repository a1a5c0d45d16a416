"""The hooks that a plugin may implement. A plugin is a module in the entry-point group `modelbay`."""

from collections.abc import Iterable

import pluggy

from backends.plugins.base import Device, Runtime
from backends.plugins.metric import Metric

hookspec = pluggy.HookspecMarker("modelbay")
hookimpl = pluggy.HookimplMarker("modelbay")


@hookspec
def modelbay_runtimes() -> Iterable[Runtime]:  # type: ignore[empty-body]
    """The kinds of model that this plugin loads."""


@hookspec
def modelbay_devices() -> Iterable[Device]:  # type: ignore[empty-body]
    """The kinds of hardware that this plugin finds and prepares."""


@hookspec
def modelbay_metrics() -> Iterable[Metric]:  # type: ignore[empty-body]
    """The ways that this plugin scores a version on an evaluation set."""
