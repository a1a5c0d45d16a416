"""Turn a SOURCE (a folder, an archive, a model file, hf:org/name or a URL) into the bytes of an upload."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path, PurePosixPath

from backends.huggingface import trainer
from backends.huggingface.folder import ADAPTER_CONFIG
from backends.runtimes.onnx import graph
from serving import packing
from serving.client import upload_files, urls
from serving.client.upload_files import UploadFile, read_errors, with_read_errors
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
    files: Callable[[], list[UploadFile]]
    """Lists the same content file by file, to send only a part of it."""
    close: Callable[[], object] = lambda: None
    """Deletes what was downloaded for it."""


def is_source(text: str) -> bool:
    """Whether `text` reads as something to import, not as name[:version]."""
    return text.startswith("hf:") or "/" in text or os.path.lexists(text)


def open_source(source: str, exclude: str | Iterable[str] = ()) -> Upload:
    """`exclude` has glob patterns for the files and folders to leave out of a folder or a repository."""
    patterns = [exclude] if isinstance(exclude, str) else [*exclude]
    with read_errors():
        if urls.is_url(source):
            return _open_url(source, patterns)
        if source.startswith("hf:"):
            from serving.client import hub

            if hub.names_file(address := source.removeprefix("hf:")):
                return _open_file(hub.download_file(address), patterns)
            name, files = hub.download(address)
            return _packed(f"{name}/", _with_base(_without(files, patterns), is_local=False))
        path = Path(os.path.abspath(os.path.expanduser(source)))  # noqa: PTH100, PTH111 (links keep their names)
        return _open_folder(path, patterns) if path.is_dir() else _open_file(path, patterns)


def _open_url(url: str, exclude: Collection[str]) -> Upload:
    """Download to a temporary folder, which lasts until the upload is closed or its chunks are collected."""

    def choose(paths: Collection[str]) -> Collection[str]:
        return _without({path: Path(path) for path in paths}, [*exclude, *_SKIPPED])

    folder = Path(tempfile.mkdtemp(prefix="modelbay-"))
    try:
        found = urls.download(url, folder, choose)
        if isinstance(found, Path):
            upload = _open_file(found, exclude)
        else:
            upload = _packed(f"{urls.name_of(url)}/", _with_base(found, is_local=False))
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    return replace(upload, close=weakref.finalize(upload.chunks, shutil.rmtree, folder, ignore_errors=True))


def _open_file(file: Path, exclude: Collection[str]) -> Upload:
    if exclude and file.exists():
        raise ModelbayError("invalid_input", f"--exclude is for a folder, and {file.name} is one file")
    beside = {name: file.parent / name for name in graph.external_files(file)}
    if data := {name: path for name, path in beside.items() if path.is_file()}:
        return _packed(file.name, {"model.onnx": file} | data)
    chunks = with_read_errors(packing.chunks_of(file))
    return Upload(file.name, packing.size_of(file), chunks, partial(upload_files.of_file, file))


def _open_folder(folder: Path, exclude: Collection[str]) -> Upload:
    if (folder / "snapshots").is_dir() and (folder / "refs/main").is_file():  # A Hugging Face cache entry.
        folder = folder / "snapshots" / (folder / "refs/main").read_text().strip()
    in_cache = folder.parent.name == "snapshots" and folder.parent.parent.name.startswith("models--")
    name = folder.parent.parent.name.split("--", 2)[-1] if in_cache else folder.name
    files = _without(files_in(folder), exclude)
    _refuse_only_checkpoints(folder, files)
    return _packed(f"{name}/", _with_base(files, is_local=True))


def _without(files: dict[str, Path], exclude: Collection[str]) -> dict[str, Path]:
    """Leave a file out if a pattern matches its name or its path, or those of a folder that holds it."""
    patterns = [PurePosixPath(pattern).as_posix() for pattern in exclude]  # Without ./ or a last slash.

    def is_excluded(file: PurePosixPath) -> bool:
        names = (*file.parts, *map(str, (file, *file.parents[:-1])))
        return any(fnmatchcase(name, pattern) for name in names for pattern in patterns)

    if not patterns:
        return files
    return {file: path for file, path in files.items() if not is_excluded(PurePosixPath(file))}


def _refuse_only_checkpoints(folder: Path, files: Collection[str]) -> None:
    """Refuse a Trainer's output folder with no final model, before its gigabytes are sent."""
    checkpoints = trainer.checkpoints_in(files)
    if checkpoints and all(map(trainer.is_output, files)) and not _wrapper(files):
        raise ModelbayError(
            "invalid_bundle",
            f"the folder has a Trainer's checkpoints but no final model; name one, such as the latest: "
            f"{folder / checkpoints[-1]}",
        )


def _wrapper(files: Collection[str]) -> str:
    """The folder that holds all the files, if any, with its slash. The server looks inside it."""
    common = os.path.commonpath([os.path.dirname(file) for file in files] or [""])  # noqa: PTH120
    return f"{common}/" if common else ""


def _with_base(files: dict[str, Path], *, is_local: bool) -> packing.Entries:
    wrapper = _wrapper(files)
    if wrapper + ADAPTER_CONFIG not in files:
        return files
    from serving.client import adapter_base

    inside = {file.removeprefix(wrapper): path for file, path in files.items()}
    return {
        wrapper + file: entry for file, entry in adapter_base.with_base(inside, is_local=is_local).items()
    }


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
    chunks = with_read_errors(packing.tar(files))
    return Upload(filename, packing.tar_size(files), chunks, partial(upload_files.of_entries, files))
