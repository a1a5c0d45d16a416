"""Any model that a `handler.py` wraps in a `Model` class."""

import re
from typing import Any

from backends.context import Context
from backends.errors import BundleError
from backends.hookspecs import hookimpl
from backends.plugin import Bundle, Runtime
from backends.runner import Runner

_DEFINES_MODEL = re.compile(rb"^(\xef\xbb\xbf)?class Model\b", re.MULTILINE)
_MOST_BYTES = 4 << 20


class PythonRunner(Runner):
    def __init__(self, context: Context) -> None:
        model = getattr(context.module("handler"), "Model", None)
        if model is None or not hasattr(model, "predict"):
            raise BundleError("handler.py needs a `class Model` with `predict(self, items, contexts)`")
        self._model = model() if model.__init__ is object.__init__ else model(context)
        self.task = context.task or "custom"

    def predict(self, items: list[Any], contexts: list[Context]) -> Any:
        return self._model.predict(items, contexts)


class Python(Runtime):
    name = "python"

    def recognise(self, bundle: Bundle) -> bool:
        if "handler.py" not in bundle.files:
            return False
        with (bundle.path / "handler.py").open("rb") as handler:
            return bool(_DEFINES_MODEL.search(handler.read(_MOST_BYTES)))

    def check(self, bundle: Bundle) -> None:
        if "handler.py" not in bundle.files:
            raise BundleError("`impl: python` needs a handler.py, with a `class Model`, at the bundle's top")

    def load(self, bundle: Bundle, context: Context) -> Runner:
        return PythonRunner(context)


@hookimpl
def modelbay_runtimes() -> list[Runtime]:
    return [Python()]
