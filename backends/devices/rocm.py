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

_LIBRARIES_IN_WHEELS = ("torch/lib/libamdhip64.so*", "_rocm_sdk_core/lib/libamdhip64.so*")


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
    # These index the cards that ROCR_VISIBLE_DEVICES leaves visible, so that variable is never changed.
    variables = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
    torch_build = "hip"
    torch_advice = "install a ROCm build of torch that suits the card"
    onnx_advice = "install AMD's onnxruntime-migraphx for your ROCm release, in place of onnxruntime"
    strict_by_default = True

    def cards(self) -> list[drivers.Card]:
        """List the cards, trying torch's own copy of the HIP library first: the system may have none."""
        bundled = [
            str(file)
            for folder in sys.path
            for pattern in _LIBRARIES_IN_WHEELS
            for file in Path(folder).glob(pattern)
        ]
        return drivers.cards([*bundled, *self.driver_libraries], self.driver_functions)

    def prepare(self, placement: Placement) -> str:
        """Also give MIGraphX a compilation cache, without which it compiles again at every change of shape.

        The cache is per worker: versions may share a graph, and a sealed one must leave nothing on disk.
        """
        if placement.scratch and "onnxruntime" in placement.libraries:
            cache = placement.scratch / "migraphx"
            cache.mkdir(exist_ok=True)
            os.environ["ORT_MIGRAPHX_MODEL_CACHE_PATH"] = str(cache)
        return super().prepare(placement)

    def unsupported_architecture(self, torch: Any, index: int) -> str | None:
        """Compare the card with torch's build targets. A test kernel on the wrong card can crash torch."""
        architecture = str(torch.cuda.get_device_properties(index).gcnArchName).partition(":")[0]
        targets = [target.partition(":")[0] for target in torch.cuda.get_arch_list()]
        if not targets or architecture in targets or any("generic" in target for target in targets):
            return None
        return architecture

    def onnx_candidates(self, memory_limit: int | None, strict_math: bool) -> list[OnnxProvider]:
        keys = {"MIGraphXExecutionProvider": "migraphx_mem_limit", "ROCMExecutionProvider": "gpu_mem_limit"}
        return [(name, {key: str(memory_limit)} if memory_limit else {}) for name, key in keys.items()]


@hookimpl
def modelbay_devices() -> list[Device]:
    return [Rocm()]
