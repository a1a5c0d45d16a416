"""Say in Triton's terms why an upload was refused, where no runtime could."""

from collections.abc import Collection
from pathlib import Path

from backends.errors import BundleError, Unrecognised
from backends.plugins.base import Bundle
from backends.triton_folders import layout, model_folder, support
from backends.triton_folders.config import read


def cause_of(error: BundleError, path: Path, files: Collection[str]) -> str | None:
    """A better message than the error's, if the files are a Triton repository or model folder."""
    if names := layout.model_names(files):
        listed = ", ".join(names[:8]) + (", ..." if len(names) > 8 else "")
        return (
            f"this is a Triton model repository ({listed}), and a bundle is one model; import each model's "
            "folder, or serve them all with `modelbay serve REPOSITORY`"
        )
    if not isinstance(error, Unrecognised):
        return None
    if any(file.endswith(".plan") for file in files):
        return support.NO_TENSORRT
    if not layout.is_model_folder(files):
        return None
    bundle = Bundle(path=path, files=sorted(files), options={})
    try:
        config = read(bundle)
        support.refuse_unsupported(config, files)
        if config and config["backend"]:
            model_folder.served_file(bundle, config, config["backend"])
    except BundleError as cause:
        return str(cause)
    return None


def refuse_unsupported_features(folder: Path) -> None:
    """Raise for a repository's model that, as a plain bundle, would be served without what it asks for."""
    try:
        config = read(Bundle(path=folder, files=[layout.CONFIG], options={}))
    except (BundleError, OSError):  # The import or the load reports a config that cannot be read.
        return
    if config and (reason := support.unsupported_feature(config)):
        raise BundleError(f"{layout.CONFIG}: {reason}")
