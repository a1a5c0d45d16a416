"""Give a handler the folder that TorchServe would: the archive's files, in a place that it may write to."""

import os
import shutil
from pathlib import Path

from backends.plugins.base import Bundle
from backends.plugins.bundle_text import read_text
from backends.runtimes.torchserve.archive import MANIFEST, Archive

_MIN_LINKED_BYTES = 16 << 20


def lay_out(bundle: Bundle, archive: Archive, folder: Path) -> None:
    """Copy the files. A large one is linked instead, unless this process could write through the link."""
    for file in bundle.files:
        source, target = (bundle.path / file).absolute(), folder / file
        target.parent.mkdir(parents=True, exist_ok=True)
        if file in (MANIFEST, archive.config_file):  # TorchServe's loader reads only plain UTF-8.
            target.write_bytes(read_text(bundle, file).encode())
        elif source.stat().st_size >= _MIN_LINKED_BYTES and not os.access(source, os.W_OK):
            target.symlink_to(source)
        else:
            shutil.copyfile(source, target)
