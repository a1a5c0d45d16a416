"""Say in one sentence that a model needs a package which modelbay does not install."""

import importlib.util
import re
from collections.abc import Iterator
from contextlib import contextmanager

from backends.errors import BundleError

_ADVICE = {
    "timm": (
        "this model needs timm; run `pip install 'modelbay[timm]'` where the workers run, with torchvision "
        "from the index that their torch came from"
    ),
    "torchvision": (
        "this model's processor needs torchvision; run `pip install torchvision` where the workers run, from "
        "the index that their torch came from"
    ),
}


def require(*packages: str) -> None:
    for package in packages:
        if not importlib.util.find_spec(package):
            raise BundleError(_ADVICE[package]) from None


@contextmanager
def explaining_missing() -> Iterator[None]:
    """Replace transformers' own error, which names the package that it lacks only in its message."""
    try:
        yield
    except BundleError:
        raise
    except (ImportError, ValueError) as error:
        # Its lists of what it supports have names such as TimmWrapperConfig, which are not the package's.
        words = re.findall(r"\w+", str(error).lower())
        require(*(package for package in _ADVICE if package in words))
        raise
