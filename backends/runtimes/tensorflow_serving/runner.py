"""TensorFlow Serving's REST API as a runner. It uses the columnar form, which needs no common batch axis."""

import base64
import json
from typing import Any
from urllib.parse import quote

import httpx
import numpy as np

from backends.errors import BundleError
from backends.media import decoding
from backends.plugins.context import Context
from backends.plugins.runner import TensorSpec
from backends.runtimes.tensorflow.signatures import chosen_signature
from backends.tensors.conversion import Tensors, to_numpy
from backends.tensors.runner import TensorRunner

_DTYPES = {"float": "float32", "double": "float64", "half": "float16", "string": "bytes"}


class ServingRunner(TensorRunner):
    """Forwards requests to one model in TensorFlow Serving. One worker owns it and its HTTP client."""

    opaque = True
    ordered = False

    def __init__(self, context: Context) -> None:
        options = context.options
        settings = context.runtime_settings
        self._client = httpx.Client(base_url=settings["url"], timeout=settings["timeout"], trust_env=False)
        version = "" if options["version"] is None else f"/versions/{options['version']}"
        self._path = f"/v1/models/{quote(options['model'], safe='')}{version}"
        signatures = self._call("GET", f"{self._path}/metadata")["metadata"]["signature_def"]["signature_def"]
        self._signature = chosen_signature(
            options["signature"], [key for key in signatures if key[:2] != "__"]
        )
        inputs, outputs = (
            [_spec(*pair) for pair in sorted(signatures[self._signature][side].items())]
            for side in ("inputs", "outputs")
        )
        super().__init__(context, inputs, outputs, shared=[spec.name for spec in inputs if spec.shape == ()])

    def run(self, feed: Tensors) -> dict[str, Any]:
        outputs = self.ask(feed)["outputs"]
        if len(self.outputs) == 1:  # A single output loses its name.
            outputs = {self.outputs[0].name: outputs}
        return {spec.name: _array(outputs[spec.name], spec) for spec in self.outputs}

    def ask(self, inputs: Any) -> Any:
        """Send a predict request, and return the whole reply. Both sides write NaN and infinities bare."""
        body = json.dumps({"signature_name": self._signature, "inputs": inputs}, default=_to_json)
        return self._call("POST", f"{self._path}:predict", body)

    def _call(self, method: str, path: str, body: str | None = None) -> Any:
        try:
            reply = self._client.request(
                method, path, content=body, headers={"Content-Type": "application/json"}
            )
        except httpx.TransportError as error:
            raise BundleError(
                f"TensorFlow Serving does not answer ({type(error).__name__}: {error})"
            ) from None
        try:
            content = json.loads(reply.content)
        except ValueError:
            content = None
        if reply.is_success and isinstance(content, dict):
            return content
        message = content.get("error") if isinstance(content, dict) else reply.text
        cause = " ".join(str(message).split())[:1000]
        if reply.status_code == 400 and body:
            raise RuntimeError(f"INVALID_ARGUMENT: {cause}")
        raise BundleError(f"TensorFlow Serving answered {path} with {reply.status_code}: {cause}")


def _spec(name: str, info: dict[str, Any]) -> TensorSpec:
    kind = info["dtype"].removeprefix("DT_").lower()
    shape = info.get("tensor_shape", {})
    sizes = None if shape.get("unknown_rank") else [int(dim.get("size", 0)) for dim in shape.get("dim", ())]
    return TensorSpec.of(name, _DTYPES.get(kind, kind), sizes)


def _to_json(value: Any) -> Any:
    if isinstance(value, bytes):
        return {"b64": base64.b64encode(value).decode()}
    return to_numpy(value).tolist()


def _array(value: Any, spec: TensorSpec) -> Any:
    if spec.dtype == "bytes":
        return np.vectorize(decoding.unwrap, otypes=[object])(np.asarray(value, dtype=object))
    return np.asarray(value, dtype=str(spec.dtype).replace("bfloat16", "float32"))
