import io

import msgspec
import pytest

from storage.database import Database
from storage.folder import StorageFolder
from storage.registry import Registry
from storage.staging import Limits
from tests import bundles


class Store:
    """A registry whose one runtime takes any files."""

    def __init__(self, root):
        self.root = root
        self._open()

    def _open(self):
        self._folder = StorageFolder(self.root)
        self._database = Database(self._folder.database)
        self.registry = Registry(self._folder, self._database, Limits(size=1 << 20, files=50))

    def close(self):
        self._database.close()
        self._folder.close()

    def reopen(self):
        self.close()
        self._open()

    def add(self, content, name="m", version=None, distro=None, filename=""):
        def describe(tree, files, declared):
            return msgspec.structs.replace(declared, impl=declared.impl or "any")

        stream = io.BytesIO(bundles.tar(content) if isinstance(content, dict) else content)
        with self.registry.staged(stream, filename, describe) as bundle:
            return self.registry.add(bundle, name, version, distro)[0]

    def files(self):
        return sorted(
            path for part in ("models", "blobs", ".modelbay-tmp") for path in (self.root / part).rglob("*")
        )


@pytest.fixture
def store(tmp_path):
    opened = Store(tmp_path / "storage")
    yield opened
    opened.close()
