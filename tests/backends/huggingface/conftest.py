import tarfile

import pytest

from serving.client.sources import open_source
from serving.importer import ChunkReader


@pytest.fixture
def ship(tmp_path_factory):
    """Gives the folder that the server would unpack."""

    def unpacked(source, exclude=()):
        target = tmp_path_factory.mktemp("shipped")
        upload = open_source(str(source), exclude)
        with tarfile.open(fileobj=ChunkReader(upload.chunks), mode="r|") as archive:
            archive.extractall(target, filter="data")
        return target

    return unpacked
