"""Turn a SOURCE (a folder, an archive, a model file or hf:org/name) into the bytes of an upload."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from backends.runtimes.onnx import graph
from serving import packing
from serving.errors import ModelbayError

# The server ignores these too. They can be large, so skipping them here saves sending them.
_SKIPPED = {
    ".git",
    ".venv",
    "__pycache__",
    ".ipynb_checkpoints",
    ".mypy_cache",
    ".pytest_cache",
    ".ruff_cache",
}


@dataclass(frozen=True)
class Upload:
    filename: str
    """What the model is named after. A folder's ends in a slash."""
    size: int
    chunks: Iterator[bytes]


def is_source(text: str) -> bool:
    """Whether `text` reads as something to import, not as name[:version]."""
    return text.startswith("hf:") or "/" in text or os.path.lexists(text)


def open_source(source: str) -> Upload:
    try:
        if source.startswith("hf:"):
            from serving.client import hub

            if hub.names_file(address := source.removeprefix("hf:")):
                return _open_file(hub.download_file(address))
            name, files = hub.download(address)
            return _packed(f"{name}/", files)
        path = Path(os.path.abspath(os.path.expanduser(source)))  # noqa: PTH100, PTH111 (links keep their names)
        return _open_folder(path) if path.is_dir() else _open_file(path)
    except OSError as error:
        raise _unreadable(error) from None


def _open_file(file: Path) -> Upload:
    beside = {name: file.parent / name for name in graph.external_files(file)}
    if data := {name: path for name, path in beside.items() if path.is_file()}:
        return _packed(file.name, {"model.onnx": file} | data)
    return Upload(file.name, packing.size_of(file), _with_read_errors(packing.chunks_of(file)))


def _open_folder(folder: Path) -> Upload:
    if (folder / "snapshots").is_dir() and (folder / "refs/main").is_file():  # A Hugging Face cache entry.
        folder = folder / "snapshots" / (folder / "refs/main").read_text().strip()
    in_cache = folder.parent.name == "snapshots" and folder.parent.parent.name.startswith("models--")
    name = folder.parent.parent.name.split("--", 2)[-1] if in_cache else folder.name
    return _packed(f"{name}/", files_in(folder))


def files_in(folder: Path) -> dict[str, Path]:
    return {file.relative_to(folder).as_posix(): file for file in _walk(folder, ())}


def _walk(folder: Path, ancestors: tuple[Path, ...]) -> Iterator[Path]:
    """Yield the files to pack, following links. Skip storage folders and virtual environments."""
    if (real := folder.resolve()) in ancestors:
        raise OSError(0, "it links to a folder that holds it", str(folder))
    for path in sorted(folder.iterdir()):
        if path.name in _SKIPPED:
            continue
        if path.is_dir():
            is_storage_folder = (path / "state.db").exists() and (path / "format").exists()
            if not is_storage_folder and not (path / "pyvenv.cfg").exists():
                yield from _walk(path, (*ancestors, real))
        elif path.is_file():
            yield path
        elif not path.name.startswith(".#"):  # An editor's lock, which is a link to nowhere by design.
            raise OSError(0, "it is a broken link, or not a regular file", str(path))


def _packed(filename: str, files: packing.Entries) -> Upload:
    return Upload(filename, packing.tar_size(files), _with_read_errors(packing.tar(files)))


def _with_read_errors(chunks: Iterator[bytes]) -> Iterator[bytes]:
    try:
        yield from filter(None, chunks)
    except OSError as error:
        raise _unreadable(error) from None


def _unreadable(error: OSError) -> ModelbayError:
    hint = (
        "; a model on the Hugging Face Hub is written hf:org/name"
        if isinstance(error, FileNotFoundError)
        else ""
    )
    return ModelbayError("invalid_input", f"cannot read {error.filename}: {error.strerror}{hint}")
