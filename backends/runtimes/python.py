"""Any model that a `handler.py` wraps in a `Model` class."""

from typing import Any

from backends.errors import BundleError
from backends.plugins.base import Bundle, Runtime
from backends.plugins.bundle_code import defines_model
from backends.plugins.bundle_imports import ml_libraries, reached_files
from backends.plugins.context import Context
from backends.plugins.hookspecs import hookimpl
from backends.plugins.runner import Runner


class PythonRunner(Runner):
    """Runs the `Model` class of a bundle's handler.py. One worker owns it."""

    def __init__(self, context: Context) -> None:
        model = getattr(context.module("handler"), "Model", None)
        if model is None or not hasattr(model, "predict"):
            raise BundleError("handler.py needs a `class Model` with `predict(self, items, contexts)`")
        self._model = model() if model.__init__ is object.__init__ else model(context)
        self.task = context.task or "custom"
        if isinstance(capabilities := getattr(model, "capabilities", None), list | tuple):
            self.facts = {"capabilities": [*capabilities]}

    def predict(self, items: list[Any], contexts: list[Context]) -> Any:
        return self._model.predict(items, contexts)


class Python(Runtime):
    name = "python"
    _base_memory = 64 << 20

    def recognise(self, bundle: Bundle) -> bool:
        return defines_model(bundle.path, bundle.files)

    def check(self, bundle: Bundle) -> None:
        if "handler.py" not in bundle.files:
            raise BundleError("`impl: python` needs a handler.py, with a `class Model`, at the bundle's top")

    def libraries(self, bundle: Bundle) -> set[str]:
        """Return the ML libraries that the handler imports, directly or through the bundle's modules."""
        return ml_libraries(bundle, reached_files(bundle, "handler"))

    def load(self, bundle: Bundle, context: Context) -> Runner:
        return PythonRunner(context)


@hookimpl
def modelbay_runtimes() -> list[Runtime]:
    return [Python()]
