"""Models in TensorFlow Serving. The bundle names the model, and the server's settings give the address."""

from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from backends.errors import BundleError
from backends.plugins.base import Bundle, Runtime
from backends.plugins.context import Context
from backends.plugins.hookspecs import hookimpl
from backends.plugins.image_option import ImageOption
from backends.plugins.runner import Activation, Runner


@dataclass(kw_only=True)
class ServingOptions:
    model: str = ""
    version: Annotated[int, Meta(ge=0)] | None = None
    signature: str | None = None
    batchable: bool | None = None
    scores: str | None = None
    activation: Activation | None = None
    image: ImageOption | None = None


@dataclass(kw_only=True)
class ServingSettings:
    url: Annotated[str, Meta(pattern=r"^https?://[^/\s?#]+[^\s?#]*$")] | None = None
    timeout: Annotated[float, Meta(gt=0)] = 30


class TensorFlowServing(Runtime):
    name = "tensorflow-serving"
    options = ServingOptions
    settings = ServingSettings
    devices = ("cpu",)

    def check(self, bundle: Bundle) -> None:
        if not bundle.options["model"].strip("."):
            raise BundleError("set options.model to the model's name in TensorFlow Serving")

    def load(self, bundle: Bundle, context: Context) -> Runner:
        from backends.runtimes.tensorflow_serving.runner import ServingRunner

        self.check(bundle)  # The backend's options may have changed it.
        if not context.runtime_settings["url"]:
            raise BundleError(
                "the server does not know where TensorFlow Serving is; add to its settings: "
                'runtimes: {tensorflow-serving: {url: "http://HOST:8501"}}'
            )
        return ServingRunner(context)


@hookimpl
def modelbay_runtimes() -> list[Runtime]:
    return [TensorFlowServing()]
