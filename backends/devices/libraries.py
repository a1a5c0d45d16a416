"""The ML libraries on a GPU.

Each constructor runs a small computation on the card. If that fails, its error says what to install.
"""

from collections.abc import Sequence
from typing import Any, Protocol

from backends.errors import BundleError, is_out_of_memory
from backends.plugins.context import OnnxProvider

_TRIAL_MODEL = bytes.fromhex(  # y = Relu(x), on one float, as an ONNX file.
    "08073a330a0c0a0178120179220452656c751201675a0f0a0178120a0a08080112040a020801620f0a0179120a0a08080112040a"
    "02080142040a00100d"
)


class GpuKind(Protocol):
    """What checking a build of torch needs to know about the cards. `Gpu` explains the fields."""

    vendor: str
    torch_build: str
    torch_advice: str

    def unsupported_architecture(self, torch: Any, index: int) -> str | None: ...


class Library:
    """One ML library's use of a worker's cards. `Gpu` owns it, and forwards `Device`'s methods to it."""

    def set_up(self, memory_limit: int | None, strict_math: bool) -> None: ...

    def synchronize(self) -> None: ...

    def check(self) -> None:
        self.synchronize()  # Once a GPU context is corrupted, every call on it fails.

    def cached_bytes(self) -> int:
        return 0

    def peak_bytes(self) -> int:
        return 0

    def empty_cache(self) -> None: ...


class Torch(Library):
    """torch's CUDA or ROCm backend, on the first `count` visible cards."""

    def __init__(self, gpu: GpuKind, count: int) -> None:
        import torch

        self._torch = torch
        self._indexes = range(count)
        release = f"torch {torch.__version__}"
        if not getattr(torch.version, gpu.torch_build, None):
            raise BundleError(f"{release} is not built for {gpu.vendor} GPUs; {gpu.torch_advice}")
        for index in self._indexes:
            fault = None
            try:
                if architecture := gpu.unsupported_architecture(torch, index):
                    fault = f"it has no code for {architecture}"
                else:
                    (torch.ones(1, device=f"cuda:{index}") + 1).item()
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                fault = str(error).strip().partition("\n")[0]
            if fault:
                targets = torch.cuda.get_arch_list()
                built = f", built for {' '.join(targets)}," if targets else ""
                raise BundleError(f"{release}{built} cannot use this GPU ({fault}); {gpu.torch_advice}")

    def set_up(self, memory_limit: int | None, strict_math: bool) -> None:
        cuda, backends = self._torch.cuda, self._torch.backends
        if memory_limit:
            for index in self._indexes:
                share = memory_limit / cuda.get_device_properties(index).total_memory
                cuda.set_per_process_memory_fraction(min(share, 1.0), index)
        if strict_math:
            backends.cuda.matmul.allow_tf32 = backends.cudnn.allow_tf32 = False
            backends.mha.set_fastpath_enabled(False)

    def synchronize(self) -> None:
        for index in self._indexes:
            self._torch.cuda.synchronize(index)

    def cached_bytes(self) -> int:
        return sum(map(self._torch.cuda.memory_reserved, self._indexes))

    def peak_bytes(self) -> int:
        peak = sum(map(self._torch.cuda.max_memory_allocated, self._indexes))
        for index in self._indexes:
            self._torch.cuda.reset_peak_memory_stats(index)
        return int(peak)

    def empty_cache(self) -> None:
        self._torch.cuda.empty_cache()


class OnnxRuntime(Library):
    """ONNX Runtime, on the first of the candidate providers that its build has.

    Its runs are synchronous and its settings are per session, so there is nothing to wait for or set up.
    """

    def __init__(self, candidates: Sequence[OnnxProvider], advice: str) -> None:
        import onnxruntime

        from backends.engines.onnx_sessions import open_session

        available = onnxruntime.get_available_providers()
        self.providers = [(name, options) for name, options in candidates if name in available][:1]
        if not self.providers:
            raise BundleError(f"this build of ONNX Runtime has no {candidates[0][0]}; {advice}")
        if self.providers[0][0] == "CUDAExecutionProvider" and hasattr(onnxruntime, "preload_dlls"):
            onnxruntime.preload_dlls()  # Finds the CUDA libraries that pip installed.
        try:  # A provider is listed even where it cannot load.
            self._trial = open_session(_TRIAL_MODEL, self.providers, threads=1)
            self.check()
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise BundleError(f"{str(error).strip()[:300]}; {advice}") from None

    def check(self) -> None:
        self._trial.run(None, {"x": [1.0]})
