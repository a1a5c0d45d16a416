"""What handlers and runners are told about their model and their request."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from backends.media import decoding
from backends.messages import Call, MediaLimits
from backends.plugins.bundle_code import import_from_bundle
from backends.plugins.progress import Progress

if TYPE_CHECKING:
    from PIL.Image import Image

OnnxProvider = tuple[str, dict[str, str]]


@dataclass(kw_only=True)
class Context:
    """The model's settings and the current request's values, as handlers and runners get them.

    A worker makes one to load the model, and each request gets a shallow copy with its own `request_id`,
    `parameters`, `passby` and `usage`. The worker uses them only on its main thread.
    """

    path: Path
    """The bundle's folder. Read-only."""
    scratch: Path
    """A folder that this worker may write to. It is removed with the worker."""
    device: str = "cpu"
    onnx_providers: list[OnnxProvider] = field(default_factory=list)
    """What to give ONNX Runtime for this device. Empty on the CPU."""
    memory_limit: int | None = None
    rounding: float = 0.0
    """The relative error to expect of this device, if more than float32's."""
    threads: int = 1
    impl: str = ""
    task: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    backend_options: dict[str, Any] = field(default_factory=dict)
    """Those of the options that the backend set, and not the bundle."""
    runtime_settings: dict[str, Any] = field(default_factory=dict)
    """This runtime's entry in the server's `runtimes` setting."""
    max_image_pixels: int = MediaLimits().max_image_pixels
    max_audio_seconds: float = MediaLimits().max_audio_seconds
    max_video_seconds: float = MediaLimits().max_video_seconds
    max_video_frames: int = MediaLimits().max_video_frames
    """The server settings of these names, for code that decodes media itself."""
    labels: list[str] = field(default_factory=list)
    threshold: Any = field(default_factory=list)
    """One number per label, 0.0 where none is set. Just a number if the model has no labels."""
    mapping: list[str] = field(default_factory=list)
    """One name per label, the label itself where none is set."""
    request_id: str = ""
    parameters: dict[str, Any] = field(default_factory=dict)
    passby: dict[str, Any] = field(default_factory=dict)
    """Carries values from `preprocess` to `postprocess`."""
    usage: dict[str, int] = field(default_factory=dict)
    """Counts to report with the answer, such as input_tokens."""
    _model_name: str = field(default="model", init=False, repr=False, compare=False)
    _progress: Progress = field(default_factory=Progress, init=False, repr=False, compare=False)
    _call_id: int | None = field(default=None, init=False, repr=False, compare=False)
    _call: Call | None = field(default=None, init=False, repr=False, compare=False)
    """The request as it came. Only a runner with `_is_foreign` gets it."""

    def report_progress(self) -> None:
        """Start this request's `timeout`, and `worker_timeout`, again. For long work that is sure to end."""
        if self._call_id is not None:
            self._progress.report(self._call_id)

    def image(self, item: Any) -> Image:
        """Decode bytes, base64 or a data: URL into an upright RGB picture."""
        return decoding.decode_image(item, self.max_image_pixels)

    def module(self, name: str) -> ModuleType | None:
        """Import the bundle's own `name`.py, if it has one."""
        return import_from_bundle(self.path, name) if (self.path / f"{name}.py").is_file() else None


def apply_distro(
    context: Context, threshold: Sequence[float] | float | None, mapping: Sequence[str] | None
) -> None:
    """Set the context's threshold and label mapping, with defaults for what is not given."""
    if not context.labels:
        context.threshold = threshold or 0.0
    elif isinstance(threshold, Sequence):
        context.threshold = list(threshold)
    else:
        context.threshold = [threshold or 0.0] * len(context.labels)
    context.mapping = list(mapping or context.labels)
