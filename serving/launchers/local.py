"""The launcher that starts workers on this machine."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

from serving.errors import ModelbayError
from serving.launchers.base import Output, Process, WorkerSpec, interpreter_of
from serving.launchers.process import Subprocess, find_python
from settings.backend import BackendSettings

_CACHE_VARIABLES = (
    "TMPDIR",
    "HF_MODULES_CACHE",
    "TORCHINDUCTOR_CACHE_DIR",
    "TORCH_EXTENSIONS_DIR",
    "TRITON_CACHE_DIR",
    "CUDA_CACHE_PATH",
    "NUMBA_CACHE_DIR",
)
"""Where libraries write what they derive from a model. For a sealed bundle, that must stay in memory."""


class LocalLauncher:
    """Starts workers as subprocesses. One per server; it never changes, so any thread may use it."""

    is_local = True

    def __init__(self, temporary: Path, environments: Mapping[str, Path]) -> None:
        self._temporary = temporary
        self._environments = environments

    def check(self, settings: BackendSettings, *, sealed: bool) -> None:
        for key in ("cpus", "gpus", "resources"):
            if getattr(settings, key) not in (None, {}):
                message = f"{key} is for a server with a cluster; here, use threads, device and memory_limit"
                raise ModelbayError("invalid_input", message, key)
        self._python(settings)

    def launch(self, spec: WorkerSpec, output: Output) -> Process:
        python = self._python(spec.settings)
        folder = spec.bundle.tree
        scratch = tempfile.mkdtemp(dir=folder.parent if spec.bundle.sealed else self._temporary)
        variables = dict.fromkeys(_CACHE_VARIABLES, scratch) if spec.bundle.sealed else {}
        return Subprocess(
            python, str(folder), scratch, spec.threads, variables, output, spec.shared_descriptor
        )

    def close(self) -> None:
        pass

    def _python(self, settings: BackendSettings) -> Path | None:
        return find_python(interpreter_of(settings, self._environments))
