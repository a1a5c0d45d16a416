"""Download from the Hugging Face Hub: one file, or a repository with its weights in one format only."""

import logging
import posixpath
import re
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from backends.huggingface import folder as huggingface
from backends.plugins.base import Bundle
from backends.runtimes.onnx import graph
from serving.errors import ModelbayError

_log = logging.getLogger("modelbay")

_WEIGHTS = re.compile(
    r".*\.(safetensors|bin|onnx|onnx_data|onnx\.data|h5|msgpack|ot|pt|pth|pt2|ckpt|gguf|tflite|nemo|mlmodel)"
    r"(\.index\.json)?"
)
# Weight formats, in order of preference.
_FORMATS = (
    r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?",
    r"pytorch_model(-\d+-of-\d+)?\.bin(\.index\.json)?",
    r"model\.onnx([._]data.*)?",
    r"onnx/model\.onnx([._]data.*)?",
)
_ADAPTER = re.compile(r"adapter_model\.(safetensors|bin)")
# sentence-transformers keeps each of its steps in a folder such as 1_Pooling or query_0_Transformer.
_MODULE = re.compile(r"(\d+_[^/]+|[^/]+_\d+_[A-Z][A-Za-z]+)/")
_CHAT_TEMPLATES = "additional_chat_templates/"
# Descriptions, and records of the training. None bears on a model's answers.
_DISPENSABLE = re.compile(
    r"\.git\w*|.*\.md|LICENSE.*|NOTICE.*|\w+_results\.json|trainer_state\.json|data_config\.json|train_script\.py"
)
_MAX_GGUFS_LISTED = 30
_PARALLEL_DOWNLOADS = 8


class _SeveralModels(Exception):
    """A repository has these model files, of which the user must choose one."""


def _wanted_files(files: Collection[str], fetch: Callable[[list[str]], Path]) -> list[str]:
    """Choose which of a repository's files to download.

    `fetch` downloads files and returns their folder. It is used for the configuration, which names more
    files.
    """
    if {"model.yaml", "model.yml"} & set(files):  # Made for modelbay, so every file is needed.
        return sorted(files)
    for pattern in _FORMATS:
        if weights := [file for file in files if re.fullmatch(pattern, file)]:
            break
    has_code = {"handler.py", "model.py", "inference.py"} & set(files)
    if not weights and (has_code or not huggingface.has_only_adapter_weights(files)):
        _refuse_many_ggufs(files)
        return sorted(files)
    configs = [file for file in files if file in ("config.json", "modules.json")]
    bundle = Bundle(path=fetch(configs), files=sorted(files), options={})
    if (index := huggingface.weights_file(bundle)) and index.endswith(".index.json"):
        bundle = Bundle(path=fetch([*configs, index]), files=sorted(files), options={})
    named = {huggingface.weights_file(bundle), *huggingface.shards(bundle)}
    folders = (_CHAT_TEMPLATES, *_module_folders(bundle))

    def is_wanted(file: str) -> bool:
        if file in weights or file in named:
            return True
        if _ADAPTER.fullmatch(file) or _MODULE.match(file) or file.startswith(folders):
            return not _has_safetensors_copy(file, files)
        return "/" not in file and not _WEIGHTS.fullmatch(file)

    return sorted(filter(is_wanted, files))


def _refuse_many_ggufs(files: Collection[str]) -> None:
    """Such a repository has one model in many precisions, often of hundreds of gigabytes in all."""
    ggufs = sorted(file for file in files if file.endswith(".gguf"))
    if len(ggufs) > 1 and not any(file.endswith(".py") for file in files):
        raise _SeveralModels(ggufs)


def _module_folders(bundle: Bundle) -> list[str]:
    modules = huggingface.read_any_json(bundle, "modules.json") if "modules.json" in bundle.files else []
    return [f"{module['path']}/" for module in modules if module.get("path")]


def _has_safetensors_copy(file: str, files: Collection[str]) -> bool:
    safe = re.sub(r"(pytorch_)?model\.bin$", "model.safetensors", file)
    return safe != file and safe in files


def download(address: str) -> tuple[str, dict[str, Path]]:
    """Download org/name[@revision]. Return the repository's name, and its files in the local cache."""
    import huggingface_hub as hub

    repository, _, revision = address.partition("@")

    def fetch_folder(files: list[str]) -> Path:
        paths = _fetch(repository, revision or None, files)
        return _snapshot(*paths.popitem()) if paths else Path()

    try:
        try:
            listing = hub.HfApi().model_info(repository, revision=revision or None)
        except Exception as unreachable:  # When offline, fall back on an earlier download.
            folder, files = _cached(repository, revision or "main", unreachable)
            paths = {file: folder / file for file in files}
        else:
            files = _wanted_files([sibling.rfilename for sibling in listing.siblings or ()], fetch_folder)
            paths = _fetch(repository, revision or None, files)
    except _SeveralModels as several:
        [names] = several.args
        listed = ", ".join(names[:_MAX_GGUFS_LISTED]) + (", ..." if len(names) > _MAX_GGUFS_LISTED else "")
        message = f"name one GGUF file, as in hf:{repository}/{names[0]}; the repository has {listed}"
        raise ModelbayError("invalid_input", message) from None
    except Exception as error:
        raise _not_downloaded(address, error) from None
    return repository.rpartition("/")[2], paths


def _fetch(repository: str, revision: str | None, files: list[str]) -> dict[str, Path]:
    """Download files of one commit, and return their paths in the local cache.

    A mirror may list files that it does not hold. `snapshot_download` would leave any of them out without a
    word, whether or not the model needs it.
    """
    import huggingface_hub as hub

    def fetch(file: str) -> Path | None:
        try:
            return Path(hub.hf_hub_download(repository, file, revision=revision))
        except Exception as error:
            if not _is_404(error):
                raise
            if not _DISPENSABLE.fullmatch(file):
                advice = "if it is a mirror, set HF_ENDPOINT to another"
                raise FileNotFoundError(f"the hub lists {file} but does not have it; {advice}") from None
            return None

    with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as threads:
        paths = {file: path for file, path in zip(files, threads.map(fetch, files), strict=True) if path}
    if len({_snapshot(file, path) for file, path in paths.items()}) > 1:
        raise OSError("the repository changed meanwhile; try again")
    if absent := [file for file in files if file not in paths]:
        _log.warning("hf:%s lists files that it does not have: %s", repository, ", ".join(absent))
    return paths


def _is_404(error: Exception) -> bool:
    """Whether the hub has no such file. The library wraps a 404 that lacks the Hub's own headers."""
    responses = (getattr(cause, "response", None) for cause in (error, error.__cause__))
    return any(response is not None and response.status_code == 404 for response in responses)


def _snapshot(file: str, path: Path) -> Path:
    """The cache's folder for the commit that a downloaded file is from."""
    return path.parents[file.count("/")]


def names_file(address: str) -> bool:
    return address.partition("@")[0].rstrip("/").count("/") > 1


def download_file(address: str) -> Path:
    """Download org/name/file[@revision], with an ONNX file's external data. Return its cached path."""
    import huggingface_hub as hub

    path, _, revision = address.partition("@")
    organisation, name, file = path.split("/", 2)

    def fetch(file: str) -> Path:
        return Path(hub.hf_hub_download(f"{organisation}/{name}", file, revision=revision or None))

    try:
        fetched = fetch(file)
        for data in graph.external_files(fetched):
            fetch(posixpath.join(posixpath.dirname(file), data))
    except Exception as error:
        raise _not_downloaded(address, error) from None
    return fetched


def _not_downloaded(address: str, error: Exception) -> ModelbayError:
    cause = " ".join(str(error).split())[:400]
    return ModelbayError("model_not_found", f"cannot download hf:{address}: {cause}")


def _cached(repository: str, revision: str, error_if_missing: Exception) -> tuple[Path, list[str]]:
    import huggingface_hub as hub

    names = ("config.json", huggingface.ADAPTER_CONFIG)
    found = (hub.try_to_load_from_cache(repository, name, revision=revision) for name in names)
    config = next((path for path in found if isinstance(path, str)), None)
    if config is None:
        raise error_if_missing
    folder = Path(config).parent
    return folder, _wanted_files(_files_under(folder), lambda _: folder)


def model_files_in(folder: Path) -> list[str]:
    """The files of a local model that would be downloaded, were it a repository with no model.yaml."""
    files = [file for file in _files_under(folder) if file not in ("model.yaml", "model.yml")]
    with suppress(_SeveralModels):
        return _wanted_files(files, lambda _: folder)
    return files


def _files_under(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
