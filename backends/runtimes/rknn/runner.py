"""RKNNLite as a runner. The library reports errors by return value, and logs their cause."""

import atexit
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from rknnlite.api import RKNNLite

from backends.errors import BundleError
from backends.plugins.context import Context
from backends.plugins.options import with_input_options
from backends.plugins.runner import TensorSpec
from backends.tensors.conversion import Tensors
from backends.tensors.runner import TensorRunner


class RknnRunner(TensorRunner):
    """Runs one RKNNLite model, which it releases at exit. One worker owns it."""

    opaque = True

    def __init__(self, file: Path, context: Context) -> None:
        self._model = RKNNLite()
        atexit.register(self._model.release)
        if self._model.load_rknn(str(file)) != 0:
            raise BundleError(f'RKNN could not read "{file.name}"; the log has its message')
        core = context.device.partition(":")[2]
        if self._model.init_runtime(**({"core_mask": 1 << int(core)} if core else {})) != 0:
            raise BundleError(
                "RKNN could not start the model; it must be compiled for this chip, and librknnrt.so must be "
                "as new as the toolkit that compiled it"
            )
        layout = context.options["data_format"]
        given = context.options["inputs"]
        self._layout = {"data_format": layout} if layout else {}
        # The library does not say what a model takes, and a compiled model's batch size is fixed.
        dtype = None if hasattr(context.module("handler"), "preprocess") else "float32"
        inputs = [TensorSpec(name, dtype) for name in given or ["input"]]
        super().__init__(context, with_input_options(inputs, given), batchable=False)
        pictured = self._picture_input.layout if self._picture_input else None
        if pictured in ("nchw", "nhwc") and pictured != (layout or "nhwc"):
            raise BundleError(f"options.image.layout is {pictured}; set options.data_format to that too")

    def run(self, feed: Tensors) -> dict[str, Any]:
        outputs = self.infer(
            [array.astype(np.float32) if array.dtype == np.float64 else array for array in feed.values()]
        )
        if len(outputs) == 1:
            return {"output": outputs[0]}
        return {f"output_{index}": output for index, output in enumerate(outputs)}

    def infer(self, inputs: Sequence[Any]) -> Any:
        outputs = self._model.inference(inputs, **self._layout)
        if outputs is None:
            raise BundleError("RKNN could not run the model on this input; the log has its message")
        return outputs
