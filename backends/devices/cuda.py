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

    def onnx_choices(self, memory_limit: int | None, strict_math: bool) -> list[OnnxProvider]:
        # Left to double each time, the arena would reach a limit long before the model does.
        limit = {"gpu_mem_limit": str(memory_limit), "arena_extend_strategy": "kSameAsRequested"}
        options = {"use_tf32": "0" if strict_math else "1"} | (limit if memory_limit else {})
        return [("CUDAExecutionProvider", options)]


@hookimpl
def modelbay_devices() -> list[Device]:
    return [Cuda()]
