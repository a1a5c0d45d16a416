"""Turn a worker that began in the server's Python into one in its bundle's environment.

The build is the worker's own first job. So its output is the backend's log, it ends when the worker is
ended, and it happens on whichever machine the worker runs.
"""

import importlib.metadata
import importlib.util
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import NoReturn

import msgspec

from backends.environments.providing import provide
from backends.environments.store import Store
from backends.messages import Assignment, Lock
from backends.plugins.base import Bundle
from backends.plugins.catalog import Catalog
from backends.plugins.options import checked_options

_OUR_PACKAGES = ("modelbay", "serving", "backends")


def provide_for(assignment: Assignment, scratch: Path) -> tuple[Path, Lock]:
    """Find or build the environment. Returns its folder, and what is in it."""
    wanted = assignment.environment
    assert wanted
    store = Store(Path(wanted.store)) if wanted.store else Store.of_node()
    runtime = Catalog().runtime(assignment.impl)
    options = checked_options(runtime, msgspec.json.decode(assignment.options))
    bundle = Bundle(path=Path(assignment.path), files=assignment.files, options=options)
    lock = provide(store, bundle, runtime, assignment.requires, wanted.lock, scratch)
    print(f"Running in the environment {lock.environment}: {' '.join(lock.pins)}")
    return store.root / lock.environment, lock


def restart_in(environment: Path, scratch: Path, descriptors: Iterable[int]) -> NoReturn:
    """Replace this process by a worker in that environment, with the same pid, arguments and descriptors."""
    for descriptor in descriptors:
        os.set_inheritable(descriptor, True)
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONHOME"}
    variables["PYTHONPATH"] = str(_link_our_code(scratch / ".modelbay"))
    variables["VIRTUAL_ENV"] = str(environment)
    variables["PATH"] = os.pathsep.join([str(environment / "bin"), *os.get_exec_path()])
    python = environment / "bin/python"
    os.execve(python, [str(python), *sys.orig_argv[1:]], variables)


def _link_our_code(folder: Path) -> Path:
    """Fill a folder with this modelbay and nothing else. So an environment never holds a stale copy."""
    folder.mkdir()
    for name in _OUR_PACKAGES:
        spec = importlib.util.find_spec(name)
        assert spec
        assert spec.origin
        (folder / name).symlink_to(Path(spec.origin).parent)
    ours = importlib.metadata.distribution("modelbay")
    metadata = folder / f"modelbay-{ours.version}.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: modelbay\nVersion: {ours.version}\n")
    (metadata / "entry_points.txt").write_text(ours.read_text("entry_points.txt") or "")
    return folder
