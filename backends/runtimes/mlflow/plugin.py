"""MLflow's model folders: any model with the python_function flavour."""

import posixpath
from collections.abc import Collection, Sequence
from typing import Any

from backends.errors import BundleError
from backends.plugins.base import Bundle, Runtime
from backends.plugins.context import Context
from backends.plugins.hookspecs import hookimpl
from backends.plugins.runner import Runner
from backends.runtimes.mlflow.tensor_files import need_mlflow
from backends.tables.options import TableOptions

_MAX_BYTES = 8 << 20


class Mlflow(Runtime):
    name = "mlflow"
    modules = ("mlflow", "pandas")
    install = "modelbay[mlflow]"
    options = TableOptions
    priority = -10  # Below the runtimes that run a model file in it. Above those of the pickles inside.

    def recognise(self, bundle: Bundle) -> bool:
        return bool(_descriptions(bundle))

    def priority_for(self, bundle: Bundle) -> int:
        return 1 if need_mlflow(bundle) else self.priority

    def check(self, bundle: Bundle) -> None:
        if "python_function" not in (flavours := _flavours(bundle)):
            raise BundleError(
                f"MLmodel has no python_function flavour, only: {', '.join(map(str, flavours)) or 'none'}. "
                "MLflow leaves it out for a model that has no `predict`"
            )

    def libraries(self, bundle: Bundle) -> Collection[str]:
        uses_torch = _flavours(bundle).keys() & {"pytorch", "transformers", "sentence_transformers"}
        return ("torch",) if uses_torch else ()

    def requirements(self, bundle: Bundle) -> Sequence[str]:
        """The folder's own requirements.txt names the model's libraries, and often an older MLflow."""
        return ["mlflow-skinny", "pandas", "scipy"]

    def load(self, bundle: Bundle, context: Context) -> Runner:
        from backends.runtimes.mlflow.loading import load

        return load((bundle.path / _description(bundle)).parent, context)


def _descriptions(bundle: Bundle) -> list[str]:
    return [file for file in bundle.files if posixpath.basename(file) == "MLmodel"]


def _description(bundle: Bundle) -> str:
    """The outermost MLmodel. Others are copies, or belong to models among its artifacts."""
    if bundle.options["file"]:
        return bundle.pick()
    if not (found := _descriptions(bundle)):
        raise BundleError("the bundle has no MLmodel file; import the folder that `save_model` wrote")
    depth = min(file.count("/") for file in found)
    first, *others = (file for file in found if file.count("/") == depth)
    if others:
        raise BundleError(
            f"there are several models ({', '.join([first, *others[:9]])}); set options.file to one"
        )
    return first


def _flavours(bundle: Bundle) -> dict[Any, Any]:
    import yaml

    file = _description(bundle)
    try:
        described = yaml.safe_load(bundle.head(file, _MAX_BYTES))
    except (yaml.YAMLError, RecursionError) as error:
        raise BundleError(f'"{file}" is not valid YAML: {error}') from None
    flavours = described.get("flavors") if isinstance(described, dict) else None
    if not isinstance(flavours, dict):
        raise BundleError(f'"{file}" has no `flavors`; import the folder as `save_model` wrote it')
    return flavours


@hookimpl
def modelbay_runtimes() -> list[Runtime]:
    return [Mlflow()]
