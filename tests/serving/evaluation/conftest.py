import pytest

from tests.serving.evaluation.parity import Parity


@pytest.fixture
def parity(server, folder, name):
    return Parity(server, folder, name)
