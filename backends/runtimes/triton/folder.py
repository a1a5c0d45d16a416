"""Find a Python model among a bundle's files, and read what its source says. Nothing here runs it."""

import ast
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from backends.errors import BundleError
from backends.plugins.base import Bundle
from backends.plugins.bundle_imports import reached_files
from backends.runtimes.triton import bls
from backends.triton_folders import config as configs
from backends.triton_folders import layout, support
from backends.triton_folders.config import Config

CLASS_NAME = "TritonPythonModel"

_MAX_SOURCE_BYTES = 4 << 20
_IGNORED_PARAMETERS = ("EXECUTION_ENV_PATH", "FORCE_CPU_ONLY_INPUT_TENSORS")


@dataclass(frozen=True)
class PythonModelFolder:
    """Where a bundle's model is. A model file at the top, outside any version folder, is version 1."""

    bundle: Bundle
    config: Config | None
    version: int
    is_flat: bool
    filename: str

    @classmethod
    def of(cls, bundle: Bundle, config: Config | None) -> Self:
        filename = (config and config["default_model_filename"]) or layout.MODEL_FILES["python"]
        version = configs.served_version(config, bundle.files)
        is_flat = filename in bundle.files and f"{version}/{filename}" not in bundle.files
        return cls(bundle, config, 1 if is_flat or version is None else version, is_flat, filename)

    @property
    def model_file(self) -> str:
        return self.filename if self.is_flat else f"{self.version}/{self.filename}"

    @property
    def module_name(self) -> str:
        return self.filename.removesuffix(".py").replace("/", ".")

    @property
    def files(self) -> list[str]:
        """The bundle's files as they would lie in Triton's layout."""
        return [f"{self.version}/{file}" if self.is_flat else file for file in self.bundle.files]

    def defines_model(self) -> bool:
        """Whether the model file has the class itself, and does not just import it."""
        if self.model_file not in self.bundle.files or not self.model_file.endswith(".py"):
            return False
        source = self.bundle.head(self.model_file, _MAX_SOURCE_BYTES).replace(b"\0", b"")  # UTF-16 too.
        return f"class {CLASS_NAME}".encode() in source

    def sources(self) -> set[str]:
        """The model file, and the bundle's files that it imports."""
        folders = ("",) if self.is_flat else (f"{self.version}/", "")
        return reached_files(self.bundle, self.module_name.partition(".")[0], folders)

    def check(self) -> None:
        """Raise `BundleError` for a model that could never answer."""
        support.refuse_unsupported(self.config, self.files)
        if self.config and self.config["backend"] not in ("", "python"):
            raise BundleError(
                f'{layout.CONFIG} names the backend "{self.config["backend"]}", and `impl: triton` is for '
                "Python models; leave `impl` out"
            )
        if self.model_file not in self.bundle.files:
            raise BundleError(f'there is no "{self.model_file}"; a Python model has its {CLASS_NAME} there')
        if self.bundle.head(self.model_file, 2) in (b"\xff\xfe", b"\xfe\xff"):
            raise BundleError(f'"{self.model_file}" is in UTF-16, which Python cannot run; save it as UTF-8')
        if calls := bls.certain_calls(self._parsed(self.model_file)):
            call, name = next(iter(calls.items()))
            raise BundleError(f'"{self.model_file}", line {call.lineno}: {bls.refusal(name)}')

    def warnings(self, config: Config) -> list[str]:
        """What Triton would do with this model and modelbay does not. `config` is the completed one."""
        ignored = [f"parameters.{key}" for key in _IGNORED_PARAMETERS if key in config["parameters"]]
        found = support.warnings(config, self.files, ignored)
        sources = sorted(self.sources())
        for file in sources:
            if calls := bls.calls(self._parsed(file)):
                call, name = next(iter(calls.items()))
                found.append(
                    f'a request that reaches "{file}", line {call.lineno}, fails: {bls.refusal(name)}'
                )
        if any(b"MetricFamily" in self.bundle.head(file, _MAX_SOURCE_BYTES) for file in sources):
            found.append("the model's custom metrics (MetricFamily) are accepted, but not exported")
        return found

    def _parsed(self, file: str) -> ast.Module:
        """Empty if the file does not parse. Importing it will say why."""
        with suppress(SyntaxError, ValueError, RecursionError, MemoryError):
            return ast.parse(self.bundle.head(file, _MAX_SOURCE_BYTES))
        return ast.Module([], [])
