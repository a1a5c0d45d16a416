"""modelbay's public names. Everything in the other packages is internal.

Each name is imported on first use, so that a client does not load NumPy, nor a worker an HTTP library.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from backends.errors import BundleError, InputError
    from backends.plugins.base import Bundle, Device, ImportDefaults, Placement, Runtime
    from backends.plugins.context import Context
    from backends.plugins.hookspecs import hookimpl
    from backends.plugins.metric import Metric
    from backends.plugins.runner import Runner, Step, StreamingRunner, TensorOptions, TensorSpec
    from backends.tensors.runner import TensorRunner
    from serving.client.client import Client
    from serving.errors import ModelbayError

__all__ = [
    "Bundle",
    "BundleError",
    "Client",
    "Context",
    "Device",
    "ImportDefaults",
    "InputError",
    "Metric",
    "ModelbayError",
    "Placement",
    "Runner",
    "Runtime",
    "Step",
    "StreamingRunner",
    "TensorOptions",
    "TensorRunner",
    "TensorSpec",
    "hookimpl",
]

_NAMES_BY_MODULE = {
    "backends.plugins.context": ("Context",),
    "backends.errors": ("BundleError", "InputError"),
    "backends.plugins.hookspecs": ("hookimpl",),
    "backends.plugins.base": ("Bundle", "Device", "ImportDefaults", "Placement", "Runtime"),
    "backends.plugins.metric": ("Metric",),
    "backends.plugins.runner": ("Runner", "Step", "StreamingRunner", "TensorOptions", "TensorSpec"),
    "backends.tensors.runner": ("TensorRunner",),
    "serving.client.client": ("Client",),
    "serving.errors": ("ModelbayError",),
}


def __getattr__(name: str) -> Any:
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return globals().setdefault(name, getattr(importlib.import_module(module), name))
    raise AttributeError(f"module 'modelbay' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
