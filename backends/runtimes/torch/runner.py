"""What the runners of exported programs and of modules share."""

from abc import abstractmethod
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch

from backends.plugins.context import Context
from backends.plugins.options import with_input_options
from backends.plugins.runner import TensorSpec
from backends.runtimes.torch import results
from backends.tensors.conversion import Tensors
from backends.tensors.runner import TensorRunner


class TorchRunner(TensorRunner):
    """Holds a torch model, and converts between a feed's arrays and tensors on the model's device."""

    def __init__(
        self,
        model: Any,
        context: Context,
        inputs: Sequence[TensorSpec],
        outputs: Sequence[TensorSpec] = (),
        shared: Collection[str] = (),
    ) -> None:
        super().__init__(
            context, with_input_options(inputs, context.options["inputs"]), outputs, shared=shared
        )
        self.model = model
        self._device = context.device

    def run(self, feed: Tensors) -> dict[str, Any]:
        with torch.inference_mode():
            parts = results.named(self._call(feed))
            if not self._postprocessed:
                parts = results.writable(parts)
            return {name: results.to_array(value) for name, value in parts.items()}

    @abstractmethod
    def _call(self, feed: Tensors) -> Any:
        """Call the model on a feed, and return its raw result."""

    def _tensor(self, array: Any, dtype: torch.dtype | None) -> torch.Tensor:
        # A copy: a model may change its input in place, and the feed may be run again.
        tensor = torch.from_numpy(np.array(array, order="C"))
        return tensor.to(self._device, dtype or tensor.dtype)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
