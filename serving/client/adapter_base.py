"""Find the base model of an adapter, so that the two are uploaded as one bundle."""

import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path

import yaml

from backends.errors import BundleError
from backends.huggingface import adapters, folder
from backends.plugins.base import Bundle
from backends.runtimes.torchserve.archive import MANIFEST
from serving import packing
from serving.client import hub
from serving.errors import ModelbayError

_REPOSITORY = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_WAY_OUT = f"set base_model_name_or_path in {folder.ADAPTER_CONFIG} to its folder, or its name on the Hub"


def with_base(files: Mapping[str, Path], *, is_local: bool) -> packing.Entries:
    """Add the base model's files, if these are an adapter's alone.

    Only an adapter that `is_local` may name a folder: a download does not choose what is read from this disk.
    """
    bundle = _bundle(files[folder.ADAPTER_CONFIG].parent, files)
    if not folder.is_lone_adapter(bundle) or _declares_other_runtime(files):
        return files
    try:
        adapter = adapters.read(bundle)
        base = (_from_folder(adapter) if is_local else None) or _from_hub(adapter)
        if folder.ADAPTER_CONFIG in base.files:
            raise BundleError(
                f'the adapter\'s base "{adapter.base}" has an adapter too; {adapters.MERGE_HINT}'
            )
        if not folder.has_model(base):
            raise BundleError(
                f'the adapter\'s base "{adapter.base}" lacks a config.json or weights that transformers '
                f"reads; {_WAY_OUT}"
            )
        return adapters.combine(adapter, base)
    except BundleError as error:
        raise ModelbayError("invalid_bundle", str(error)) from None


def _declares_other_runtime(files: Mapping[str, Path]) -> bool:
    if MANIFEST in files:  # A TorchServe handler loads the base itself.
        return True
    path = files.get("model.yaml") or files.get("model.yml")
    try:
        declared = yaml.safe_load(path.read_bytes()) if path else None
    except yaml.YAMLError:  # The server says what is wrong with it.
        return False
    return isinstance(declared, dict) and declared.get("impl") not in (None, "", "transformers")


def _from_folder(adapter: adapters.Adapter) -> Bundle | None:
    """A relative path is from the current folder, as for peft, or else from the adapter's."""
    named = Path(os.path.expanduser(adapter.base))  # noqa: PTH111 (it does not raise for an unknown user)
    for path in (named, adapter.bundle.path / named):
        if os.path.isfile(path / "config.json") or os.path.isfile(path / folder.ADAPTER_CONFIG):  # noqa: PTH113
            return _bundle(path, hub.model_files_in(path))
    return None


def _from_hub(adapter: adapters.Adapter) -> Bundle:
    if not _REPOSITORY.fullmatch(adapter.base):
        message = f'cannot find the adapter\'s base "{adapter.base}"; {_WAY_OUT}'
        raise ModelbayError("model_not_found", message)
    try:
        _, files = hub.download(f"{adapter.base}@{adapter.revision}" if adapter.revision else adapter.base)
    except ModelbayError as error:
        message = f'cannot find the adapter\'s base "{adapter.base}"; {_WAY_OUT} ({error.message})'
        raise ModelbayError("model_not_found", message) from None
    return _bundle(files["config.json"].parent if "config.json" in files else Path(), files)


def _bundle(path: Path, files: Collection[str]) -> Bundle:
    return Bundle(path=path, files=sorted(files), options={})
