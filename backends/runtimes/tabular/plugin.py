"""Table models: scikit-learn's pickles, and the formats of XGBoost and LightGBM.

These runtimes give way to all others, as such files often lie beside another model, or a handler's.
"""

import dataclasses
from abc import abstractmethod
from collections.abc import Sequence

from backends.errors import BundleError
from backends.plugins.base import Bundle, Runtime
from backends.plugins.context import Context
from backends.plugins.hookspecs import hookimpl
from backends.plugins.runner import Runner
from backends.runtimes.tabular import formats
from backends.tables.options import TableOptions


class _TableRuntime(Runtime):
    install = "modelbay[tabular]"
    options = TableOptions
    devices = ("cpu",)
    priority = -11
    saved_by: str
    """How a user makes its file."""

    @abstractmethod
    def model_files(self, bundle: Bundle) -> list[str]:
        """The files that are in its format."""

    def recognise(self, bundle: Bundle) -> bool:
        return bool(self.model_files(bundle))

    def check(self, bundle: Bundle) -> None:
        self.model_file(bundle)

    def model_file(self, bundle: Bundle) -> str:
        if bundle.options["file"]:
            return bundle.pick()
        if found := self.model_files(bundle):
            return dataclasses.replace(bundle, files=found).pick("")
        raise BundleError(f"the bundle has no {self.name} model; save one with {self.saved_by}")

    def labels(self, bundle: Bundle) -> Sequence[str]:
        return [str(number) for number in range(formats.count_classes(bundle, self.model_file(bundle)))]

    def load(self, bundle: Bundle, context: Context) -> Runner:
        from backends.runtimes.tabular.loading import load

        return load(bundle, self.model_file(bundle), self.name, context)


class Sklearn(_TableRuntime):
    name = "sklearn"
    aliases = ("scikit-learn",)
    modules = ("sklearn",)
    priority = -12  # Beside a booster's own file, a pickle is seldom the model.
    saved_by = '`joblib.dump(model, "model.joblib")`'

    def model_files(self, bundle: Bundle) -> list[str]:
        return formats.pickles(bundle)

    def requirements(self, bundle: Bundle) -> Sequence[str]:
        is_skops = formats.is_skops(self.model_file(bundle))
        return ["scikit-learn", "pandas", *(["skops"] if is_skops else [])]


class Xgboost(_TableRuntime):
    name = "xgboost"
    modules = ("xgboost",)
    saved_by = '`model.save_model("model.ubj")`'

    def model_files(self, bundle: Bundle) -> list[str]:
        return formats.xgboost_models(bundle)

    def requirements(self, bundle: Bundle) -> Sequence[str]:
        return [
            'xgboost-cpu; platform_system == "Linux" and platform_machine == "x86_64"',
            'xgboost; platform_system != "Linux" or platform_machine != "x86_64"',
        ]


class Lightgbm(_TableRuntime):
    name = "lightgbm"
    modules = ("lightgbm",)
    saved_by = '`booster.save_model("model.txt")`'

    def model_files(self, bundle: Bundle) -> list[str]:
        return formats.lightgbm_models(bundle)

    def requirements(self, bundle: Bundle) -> Sequence[str]:
        return ["lightgbm"]


@hookimpl
def modelbay_runtimes() -> list[Runtime]:
    return [Sklearn(), Xgboost(), Lightgbm()]
