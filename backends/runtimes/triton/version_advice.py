"""Advise on a load that fails in a way that another version of a library would explain."""

import importlib.metadata
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from backends.errors import OWN_ENVIRONMENT, BundleError
from backends.execution.failures import explain


@contextmanager
def advising_on_versions() -> Iterator[None]:
    """Triton's models seldom list their packages, so they meet whatever versions the server has."""
    try:
        yield
    except ModuleNotFoundError:  # Its message has advice already.
        raise
    except (AttributeError, ImportError, TypeError) as error:
        library = _library_at_fault(error)
        if library is None:
            raise
        traceback.print_exception(error)
        version = importlib.metadata.version(library)
        major = version.partition(".")[0]
        raise BundleError(
            f"{explain(error)}. If the model was written for an older {library} than {version}, list its "
            f"packages in a requirements.txt beside config.pbtxt, with a bound such as "
            f"`{library}<{version if major == '0' else major}`, and use {OWN_ENVIRONMENT}"
        ) from error


def _library_at_fault(error: Exception) -> str | None:
    """The installed package that the model's code called, or that lacks the name which it imported."""
    modules = [frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)]
    if isinstance(error, ImportError):
        modules.append(error.name)
    distributions = importlib.metadata.packages_distributions()
    for module in modules:
        package = str(module).partition(".")[0]
        if package in distributions and package != "backends":
            return distributions[package][0]
    return None
