"""NVIDIA GPUs."""

from backends.devices.gpu import Gpu
from backends.plugins.base import Device
from backends.plugins.context import OnnxProvider
from backends.plugins.hookspecs import hookimpl


class Cuda(Gpu):
    name = "cuda"
    vendor = "NVIDIA"
    nodes = ("/dev/nvidiactl", "/proc/driver/nvidia", "/dev/dxg", "/dev/nvmap")  # The last two: WSL, Jetson.
    driver_libraries = ("libcuda.so.1",)
    driver_functions = ("cuInit", "cuDeviceGetCount", "cuDeviceGet", "cuDeviceGetName", "cuDeviceTotalMem_v2")
    variables = ("CUDA_VISIBLE_DEVICES",)
    torch_build = "cuda"
    torch_advice = "install a CUDA build of torch that suits the card and its driver"
    onnx_advice = "pip uninstall onnxruntime onnxruntime-gpu, then pip install 'onnxruntime-gpu[cuda,cudnn]'"

    def onnx_candidates(self, memory_limit: int | None, strict_math: bool) -> list[OnnxProvider]:
        options = {"use_tf32": "0" if strict_math else "1"}
        if memory_limit:
            options["gpu_mem_limit"] = str(memory_limit)
            # By default the arena doubles as it grows, and would reach the limit long before the model does.
            options["arena_extend_strategy"] = "kSameAsRequested"
        return [("CUDAExecutionProvider", options)]


@hookimpl
def modelbay_devices() -> list[Device]:
    return [Cuda()]
