"""Load a pickled model, and say when another version of its library saved it."""

import bz2
import gzip
import io
import lzma
import re
import sys
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from backends.errors import OWN_ENVIRONMENT, BundleError, is_out_of_memory
from backends.runtimes.tabular import formats

# For each module: its package, and how its version is written in what it pickles.
_VERSIONS = {
    "sklearn": (
        "scikit-learn",
        re.compile(
            rb"_sklearn_version.{1,300}?(?<![\d.])(\d+\.\d+(?:\.\d+)?(?:rc\d+|\.(?:post|dev)\d+)?)", re.S
        ),
    ),
    "xgboost": ("xgboost", re.compile(rb"\x07version\[#L\0{7}\x03i(.)i(.)i(.)", re.S)),
}
_OPENERS: dict[bytes, Callable[[Any], Any]] = {
    b"PK": lambda raw: io.BytesIO(zipfile.ZipFile(raw).read(formats.UNPACKED_SKOPS)),
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"]\0": lzma.open,
}
_CHUNK_BYTES = 1 << 20
_OVERLAP_BYTES = 400


def unpickle(file: Path) -> Any:
    """A bundle is trusted as code is, so skops is told to trust every type in it."""
    if not formats.is_skops(file.name):
        import joblib  # It reads plain pickles too.

        return joblib.load(file)
    import skops.io

    content = _zipped(file.parent) if file.name == formats.UNPACKED_SKOPS else file.read_bytes()
    return skops.io.loads(content, trusted=skops.io.get_untrusted_types(data=content))


def version_warnings(files: Iterable[Path]) -> list[str]:
    """Compare the files with the libraries that loading them has imported."""
    warnings = []
    for file in files:
        for module, (package, pattern) in _VERSIONS.items():
            installed = getattr(sys.modules.get(module), "__version__", None)
            if installed and (saved := _saved_version(file, pattern)) not in (None, installed):
                warnings.append(
                    f'"{file.name}" was saved with {package} {saved}, but {installed} is installed, so it '
                    f"may fail or answer differently; put {package}=={saved} in requirements.txt, and use "
                    f"{OWN_ENVIRONMENT}"
                )
    return warnings


@contextmanager
def explaining_failures(name: str, files: Iterable[Path], others: Iterable[str] = ()) -> Iterator[None]:
    """Give an error while loading its likely cause: another version, or code that is not in the bundle."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise
        advice = [*version_warnings(files), *others]
        if not advice and isinstance(error, BundleError | ModuleNotFoundError):
            raise
        if isinstance(error, AttributeError) and "__main__" in str(error):
            advice.append(
                "It refers to code of the script that saved it; move that code to a module, import it from "
                "there, save the model again, and put the module in the bundle"
            )
        cause = str(error) if isinstance(error, BundleError) else f"{type(error).__name__}: {error}"
        raise BundleError(". ".join([f"{name} cannot be loaded: {cause[:1000]}", *advice])) from error


def _saved_version(file: Path, pattern: re.Pattern[bytes]) -> str | None:
    """Search the file's bytes, since a pickle that fails to load never gets to tell."""
    earlier = b""
    try:
        for chunk in _chunks(file):
            if found := pattern.search(earlier + chunk):
                return (
                    found[1].decode() if pattern.groups == 1 else ".".join(str(n[0]) for n in found.groups())
                )
            earlier = chunk[-_OVERLAP_BYTES:]
    except (OSError, EOFError, KeyError, zlib.error, lzma.LZMAError, zipfile.BadZipFile):
        pass  # Loading it reports the damage.
    return None


def _chunks(file: Path) -> Iterator[bytes]:
    """The content, without the compression of joblib or skops."""
    with file.open("rb") as raw:
        head = raw.peek(8)
        opener = next((opener for magic, opener in _OPENERS.items() if head.startswith(magic)), nullcontext)
        with opener(raw) as stream:
            chunks = iter(lambda: stream.read(_CHUNK_BYTES), b"")
            yield from map(zlib.decompressobj().decompress, chunks) if head.startswith(b"x") else chunks


def _zipped(folder: Path) -> bytes:
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w", strict_timestamps=False) as archive:
        for file in folder.iterdir():
            archive.write(file, file.name)
    return content.getvalue()
