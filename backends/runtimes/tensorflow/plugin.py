"""TensorFlow models: SavedModels and frozen graphs."""

import dataclasses
import platform
import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass

from backends.errors import BundleError
from backends.plugins.base import Bundle, Runtime
from backends.plugins.context import Context
from backends.plugins.hookspecs import hookimpl
from backends.plugins.runner import Runner, TensorOptions

_METADATA_FILES = ("fingerprint.pb", "keras_metadata.pb")
_KERAS = (".keras", ".h5")
# A protobuf file opens with the tag of one of its fields.
_SAVED_MODEL, _GRAPH = (b"\x08", b"\x12"), (b"\x0a", b"\x22")


@dataclass(kw_only=True)
class TensorFlowOptions(TensorOptions):
    signature: str | None = None
    allow_state: bool = False
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    shared_inputs: tuple[str, ...] = ()


def _model_file(bundle: Bundle) -> tuple[str, bool]:
    """The file, and whether it is a SavedModel. The content decides, as both kinds come under any name."""
    if not (bundle.options["file"] or bundle.having(".pb")) and (keras := bundle.having(*_KERAS)):
        raise BundleError(
            f'"{keras[0]}" is a Keras file; call model.export("folder"), and import that folder'
        )
    files = [file for file in bundle.files if posixpath.basename(file) not in _METADATA_FILES]
    numbered = [file for file in files if re.fullmatch(r"[0-9]+/saved_model\.pb", file)]
    if numbered and not bundle.options["file"] and "saved_model.pb" not in files:
        # Take the highest version, as TensorFlow Serving does.
        files = [max(numbered, key=lambda file: int(file.partition("/")[0]))]
    name = dataclasses.replace(bundle, files=files).pick(".pb")
    if not (head := bundle.head(name)).startswith(_SAVED_MODEL + _GRAPH):
        raise BundleError(f'"{name}" is neither a SavedModel nor a frozen graph in binary form')
    return name, head.startswith(_SAVED_MODEL)


class TensorFlow(Runtime):
    name = "tensorflow"
    _base_memory = 500 << 20
    variants = ("frozen", "unfrozen")
    modules = ("tensorflow",)
    install = "modelbay[tensorflow]"
    options = TensorFlowOptions
    priority = -1
    devices = ("cpu",)

    def recognise(self, bundle: Bundle) -> bool:
        has_lite = bundle.having(".tflite")
        return bool(bundle.having(".pb") or (bundle.having(*_KERAS) and not has_lite))

    def check(self, bundle: Bundle) -> None:
        _model_file(bundle)

    def requirements(self, bundle: Bundle) -> Sequence[str]:
        """The extra without its floor, so that a model can have the TensorFlow that it was saved with."""
        return ["tensorflow-cpu" if platform.machine() == "x86_64" else "tensorflow"]

    def load(self, bundle: Bundle, context: Context) -> Runner:
        from backends.runtimes.tensorflow.runner import TensorFlowRunner

        name, is_saved_model = _model_file(bundle)
        return TensorFlowRunner(bundle.path / name, is_saved_model, context)


@hookimpl
def modelbay_runtimes() -> list[Runtime]:
    return [TensorFlow()]
