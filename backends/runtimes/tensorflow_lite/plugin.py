"""TensorFlow Lite models, on LiteRT."""

from dataclasses import dataclass

from backends.errors import BundleError
from backends.plugins.base import Bundle, Runtime
from backends.plugins.context import Context
from backends.plugins.hookspecs import hookimpl
from backends.plugins.runner import Runner, TensorOptions


@dataclass(kw_only=True)
class LiteOptions(TensorOptions):
    signature: str | None = None
    allow_state: bool = False
    raw_integers: bool = False


class TensorFlowLite(Runtime):
    name = "tensorflow-lite"
    aliases = ("tflite", "litert")
    modules = ("ai_edge_litert",)
    install = "modelbay[tensorflow-lite]"
    options = LiteOptions
    priority = -1
    devices = ("cpu",)

    def recognise(self, bundle: Bundle) -> bool:
        return bool(bundle.having(".tflite"))

    def check(self, bundle: Bundle) -> None:
        if bundle.head(name := bundle.pick(".tflite"))[4:8] != b"TFL3":
            raise BundleError(f'"{name}" is not a TensorFlow Lite model')

    def load(self, bundle: Bundle, context: Context) -> Runner:
        from backends.runtimes.tensorflow_lite.runner import LiteRunner

        return LiteRunner(bundle.path / bundle.pick(".tflite"), context)


@hookimpl
def modelbay_runtimes() -> list[Runtime]:
    return [TensorFlowLite()]
