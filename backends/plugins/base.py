"""The base classes of what a plugin provides: runtimes and devices.

The server imports plugins too, so import ML libraries only inside the methods that run in a worker.
"""

from __future__ import annotations

import importlib.util
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from backends.errors import BundleError
from backends.plugins.context import Context, OnnxProvider
from backends.plugins.runner import Runner


@dataclass(frozen=True, kw_only=True)
class Bundle:
    """A version's files, and the options that it is loaded with."""

    path: Path
    files: Sequence[str]
    """Sorted, relative to `path`, with forward slashes."""
    options: dict[str, Any]

    def having(self, *suffixes: str) -> list[str]:
        """The files whose names, in lower case, end in one of the suffixes."""
        return [file for file in self.files if file.lower().endswith(suffixes)]

    def head(self, file: str, size: int = 16) -> bytes:
        """The first `size` bytes of a file, for recognising its format."""
        with (self.path / file).open("rb") as stream:
            return stream.read(size)

    def pick(self, *suffixes: str) -> str:
        """The model file: `options.file`, else the only one with such a suffix, else `model.*`."""
        if chosen := self.options.get("file"):
            if chosen not in self.files:
                raise BundleError(f'options.file names "{chosen}", which is not in the bundle')
            return str(chosen)
        found = self.having(*suffixes)
        if not found:
            raise BundleError(f"the bundle has no {' or '.join(suffixes)} file")
        top_level = [file for file in found if "/" not in file] or found
        best = [file for file in top_level if Path(file).stem == "model"] or top_level
        if len(best) > 1:
            raise BundleError(
                f"there are several model files ({', '.join(best[:10])}); set options.file to one"
            )
        return best[0]


@dataclass(frozen=True, kw_only=True)
class Placement:
    """What one worker asks of a device."""

    index: int | None
    """The N of `device: name:N`."""
    worker: int
    """The worker's index in its pool, from 0."""
    runtime: str
    by_name: bool = True
    """False under `device: auto`."""
    libraries: Collection[str] = ()
    """The top-level modules that the model computes with."""
    options: Mapping[str, Any] = field(default_factory=dict)
    memory_limit: int | None = None
    """Bytes."""
    strict_math: bool | None = None
    """None leaves it to the device."""
    scratch: Path | None = None
    """The worker's own folder, for caches. It is removed with the worker."""


@dataclass(frozen=True, kw_only=True)
class ImportDefaults:
    """What a bundle's own files say about serving it. None of it is part of the digest."""

    name: str | None = None
    """For a bundle that neither model.yaml nor the import names."""
    version: str | None = None
    """Likewise, unless that version is taken."""
    version_alias: str | None = None
    """Requests may ask for the version by this too, whatever it is stored as."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Backend settings, for a backend that does not set them itself."""


class _Provider:
    """What runtimes and devices share: a name, and a check that their packages are installed."""

    name: str
    modules: Sequence[str] = ()
    """Top-level modules that must be installed."""
    install: str = ""
    """What to `pip install` to get them."""

    def unavailable(self) -> str | None:
        """Why this cannot be used here, or None if it can."""
        missing = [module for module in self.modules if importlib.util.find_spec(module) is None]
        if not missing:
            return None
        return f"{' and '.join(missing)} must be installed: pip install '{self.install or ' '.join(missing)}'"


class Runtime(_Provider, ABC):
    """Loads and runs one kind of model."""

    aliases: Sequence[str] = ()
    variants: Sequence[str] = ()
    """What may follow the dot in `impl: name.variant`."""
    options: type[Any] | None = None
    """A dataclass of the valid options and their defaults. None lets any options through."""
    settings: type[Any] | None = None
    """Like `options`, for this runtime's entry in the server's `runtimes` setting."""
    priority: int = 0
    """If several runtimes recognise a bundle, the one with the highest priority is chosen."""
    devices: Sequence[str] = ()
    """The only devices that it can use, if it cannot use all."""
    _base_memory: int = 160 << 20
    """The bytes that a worker holds without its model, for a memory budget's first guess."""

    def recognise(self, bundle: Bundle) -> bool:
        """Whether these files are this runtime's, for a bundle without `impl`."""
        return False

    def priority_for(self, bundle: Bundle) -> int:
        """Its `priority` for a bundle that it recognises, where that depends on the files."""
        return self.priority

    def check(self, bundle: Bundle) -> None:
        """Raise `BundleError` to refuse an import that could never load."""

    def labels(self, bundle: Bundle) -> Sequence[str]:
        """The labels that the files themselves name, for a bundle that declares none."""
        return ()

    def import_defaults(self, bundle: Bundle) -> ImportDefaults:
        """The name, version and backend settings that the files suggest. It is called after `check`."""
        return ImportDefaults()

    def libraries(self, bundle: Bundle) -> Collection[str]:
        """The top-level modules that the model computes with, for the device to check and set up."""
        return self.modules

    def requirements(self, bundle: Bundle) -> Sequence[str]:
        """The packages that loading it needs, which `environment: bundle` adds to the bundle's own."""
        return [self.install] if self.install else self.modules

    def _requirements_file(self, bundle: Bundle) -> str | None:
        """The file that stands for requirements.txt, if the format names one. Options may be left out."""
        return None

    @abstractmethod
    def load(self, bundle: Bundle, context: Context) -> Runner:
        """Load the model. This runs in a worker; import the ML library here."""


class Device(_Provider, ABC):
    """Finds and prepares one kind of hardware. Every method but `unavailable` runs in a worker."""

    priority: int = 0
    """`device: auto` takes the available device with the highest priority."""
    own_memory: bool = False
    """True if `prepare` applies `memory_limit`. Otherwise that bounds the worker's resident memory."""
    label: str = ""
    """What the status calls it once it is prepared. Default: `context.device`."""
    hardware: str = ""
    """A description of the hardware for the status, such as the card's name and memory."""
    rounding: float = 0.0
    """The relative error to expect of it, if more than float32's."""
    onnx_providers: Sequence[OnnxProvider] = ()
    """ONNX Runtime's providers for it, with their options."""

    def try_out(self, placement: Placement) -> str | None:
        """Why this model cannot run here, if it cannot. `auto` then goes on to the next device."""
        return None

    @abstractmethod
    def prepare(self, placement: Placement) -> str:
        """Set the worker up, before the runtime loads. Gives the value of `context.device`."""

    def synchronize(self) -> None:
        """Wait for the work that has been queued."""

    def check(self) -> None:
        """Raise if an error has left the device unusable. The worker is then replaced."""
        self.synchronize()

    def cached_bytes(self) -> int:
        """The device memory that the allocator has reserved, in use or not."""
        return 0

    def peak_bytes(self) -> int:
        """The peak of the device memory in use since the last call."""
        return 0

    def empty_cache(self) -> None:
        """Give back the memory that nothing uses."""
