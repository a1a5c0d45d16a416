"""AMD GPUs."""

import os
import sys
from pathlib import Path
from typing import Any

from backends.devices import drivers
from backends.devices.gpu import Gpu
from backends.plugins.base import Device, Placement
from backends.plugins.context import OnnxProvider
from backends.plugins.hookspecs import hookimpl

_IN_WHEELS = ("torch/lib/libamdhip64.so*", "_rocm_sdk_core/lib/libamdhip64.so*")


class Rocm(Gpu):
    name = "rocm"
    vendor = "AMD"
    nodes = ("/dev/kfd",)
    driver_libraries = ("/opt/rocm/lib/libamdhip64.so", "libamdhip64.so")
    driver_functions = (
        "hipInit",
        "hipGetDeviceCount",
        "hipDeviceGet",
        "hipDeviceGetName",
        "hipDeviceTotalMem",
    )
    # These count within what ROCR_VISIBLE_DEVICES leaves, so that one stays as it is.
    variables = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
    torch_build = "hip"
    torch_advice = "install a ROCm build of torch that suits the card"
    onnx_advice = "install AMD's onnxruntime-migraphx for your ROCm release, in place of onnxruntime"
    strict_by_default = True

    def cards(self) -> list[drivers.Card]:
        """torch brings its own copy of the library, and the system may have none."""
        own = [str(file) for folder in sys.path for name in _IN_WHEELS for file in Path(folder).glob(name)]
        return drivers.cards([*own, *self.driver_libraries], self.driver_functions)

    def prepare(self, placement: Placement) -> str:
        """Without a cache, MIGraphX compiles again at every change of shape.

        Each worker has its own, as versions share a graph, and a sealed one must leave nothing on disk.
        """
        if placement.scratch and "onnxruntime" in placement.libraries:
            (cache := placement.scratch / "migraphx").mkdir(exist_ok=True)
            os.environ["ORT_MIGRAPHX_MODEL_CACHE_PATH"] = str(cache)
        return super().prepare(placement)

    def lacks_architecture(self, torch: Any, index: int) -> str | None:
        """Asked before the trial, which on such a card can end the process."""
        own = str(torch.cuda.get_device_properties(index).gcnArchName).partition(":")[0]
        built = [each.partition(":")[0] for each in torch.cuda.get_arch_list()]
        return None if not built or own in built or any("generic" in each for each in built) else own

    def onnx_choices(self, memory_limit: int | None, strict_math: bool) -> list[OnnxProvider]:
        keys = {"MIGraphXExecutionProvider": "migraphx_mem_limit", "ROCMExecutionProvider": "gpu_mem_limit"}
        return [(name, {key: str(memory_limit)} if memory_limit else {}) for name, key in keys.items()]


@hookimpl
def modelbay_devices() -> list[Device]:
    return [Rocm()]
