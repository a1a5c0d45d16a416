import os
import random

import pytest


@pytest.fixture(scope="session")
def scale():
    """Picks the short or the full amount."""
    return lambda short, full: full if os.environ.get("CHAOS") == "full" else short


@pytest.fixture(scope="session")
def seed():
    return int(os.environ.get("SEED") or 1)


@pytest.fixture
def dice(seed):
    """The seed fixes the choices. Where in a request a fault lands is up to the scheduler."""
    return random.Random(seed)
