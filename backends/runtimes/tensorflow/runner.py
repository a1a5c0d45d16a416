"""A TensorFlow session as a runner. It runs SavedModels of either generation, as TensorFlow Serving does."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf.message import DecodeError
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from backends.errors import BundleError
from backends.plugins.context import Context
from backends.plugins.options import unknown
from backends.plugins.runner import TensorSpec
from backends.runtimes.tensorflow import graphs
from backends.runtimes.tensorflow.signatures import chosen_signature
from backends.tensors.conversion import Tensors, as_text
from backends.tensors.runner import KEEPS_STATE, TensorRunner


class TensorFlowRunner(TensorRunner):
    """Runs a SavedModel or a frozen graph in its own session. One worker owns it."""

    ordered = False

    def __init__(self, file: Path, is_saved_model: bool, context: Context) -> None:
        tf.get_logger().setLevel("ERROR")  # It warns that sessions are the old way.
        config = tf.compat.v1.ConfigProto(
            intra_op_parallelism_threads=context.threads,
            inter_op_parallelism_threads=1,
            device_count={"GPU": 0},
            allow_soft_placement=True,  # A graph may name the GPU that it was trained on.
        )
        graph = tf.Graph()
        options = context.options
        self._session = tf.compat.v1.Session(graph=graph, config=config)
        with graph.as_default():
            try:
                definition, signatures = (
                    self._restore(file, context) if is_saved_model else _import_frozen_graph(file)
                )
            except DecodeError:
                raise BundleError(f'"{file.name}" is cut short or damaged; copy it again') from None
        inputs, outputs, defaults = _signature_tensors(signatures, options)
        if is_saved_model and not outputs:
            raise BundleError(
                "the SavedModel has no signature; save it with `signatures=`, or set options.outputs"
            )
        for_scores = bool(context.labels) and not hasattr(context.module("handler"), "postprocess")
        outputs = outputs or {
            _short(name): name for name in graphs.terminal_tensors(graph, for_scores=for_scores)
        }
        self._outputs = {name: _tensor(graph, target) for name, target in outputs.items()}
        inputs = inputs or {_short(name): name for name in graphs.placeholders(self._outputs.values())}
        self._inputs = {name: _tensor(graph, target) for name, target in inputs.items()}
        if not outputs:
            raise BundleError("the graph shows no outputs; set options.outputs")
        _refuse_unfed(self._inputs, self._outputs)
        shared = [*map(_short, options["shared_inputs"])]
        if strays := set(shared) - inputs.keys():
            raise BundleError(unknown("input in options.shared_inputs", next(iter(strays)), inputs))
        self._defaults = {name: tf.make_ndarray(value) for name, value in defaults.items() if name in inputs}
        specs = [_spec(name, tensor, name in self._defaults) for name, tensor in self._inputs.items()]
        shared += [spec.name for spec in specs if spec.shape == ()]
        if graphs.keeps_state(definition, self._outputs.values()) and not options["allow_state"]:
            raise BundleError(KEEPS_STATE)
        self.probabilities = [
            name for name, tensor in self._outputs.items() if graphs.is_probability(definition, tensor.name)
        ]
        results = [_spec(*pair) for pair in self._outputs.items()]
        super().__init__(context, specs, results, batchable=not options["allow_state"], shared=shared)

    def run(self, feed: Tensors) -> dict[str, Any]:
        feed = self._defaults | feed
        try:
            results = self._session.run(self._outputs, {self._inputs[name]: feed[name] for name in feed})
        except tf.errors.InvalidArgumentError as error:
            # The session's own message is mostly the stack that built the graph.
            cause = getattr(error.__context__, "message", error.message).partition("\n\t [[")[0]
            raise RuntimeError(
                "INVALID_ARGUMENT: " + " ".join(re.sub(r"{{.*?}}", "", cause).split())
            ) from None
        return {name: _to_array(name, value) for name, value in results.items()}

    def _restore(self, file: Path, context: Context) -> tuple[Any, dict[str, Any]]:
        if not (meta_graphs := SavedModel.FromString(file.read_bytes()).meta_graphs):
            raise DecodeError
        chosen = min(
            meta_graphs,
            key=lambda meta: ("serve" not in meta.meta_info_def.tags, len(meta.meta_info_def.tags)),
        )
        if (
            graphs.has_variables(chosen.graph_def)
            and not (file.parent / "variables/variables.index").exists()
        ):
            raise BundleError(
                "the SavedModel's weights are missing; import its whole folder, with variables/"
            )
        tags = [*chosen.meta_info_def.tags]
        folder = context.scratch / "saved_model"  # The loader knows the file by one name only.
        folder.mkdir(exist_ok=True)
        for path in file.parent.iterdir():
            if path == file or path.name != "saved_model.pb":
                (folder / ("saved_model.pb" if path == file else path.name)).symlink_to(path)
        loaded = tf.compat.v1.saved_model.load(self._session, tags, str(folder), clear_devices=True)
        return loaded.graph_def, {
            key: signature for key, signature in loaded.signature_def.items() if key[:2] != "__"
        }


def _import_frozen_graph(file: Path) -> tuple[Any, dict[str, Any]]:
    definition = tf.compat.v1.GraphDef.FromString(file.read_bytes())
    for node in definition.node:
        node.device = ""
    tf.import_graph_def(definition, name="")
    return definition, {}


def _signature_tensors(signatures: dict[str, Any], options: dict[str, Any]) -> list[dict[str, Any]]:
    """The inputs and the outputs, as tensors by name, and the inputs' defaults.

    The options may use the signature's names too.
    """
    is_needed = signatures and not (options["inputs"] and options["outputs"] and options["signature"] is None)
    key = chosen_signature(options["signature"], signatures) if is_needed else "serving_default"
    sides = []
    for side in ("inputs", "outputs"):
        declared = dict(sorted(getattr(signatures.get(key), side, {}).items()))
        for name in options[side] or declared:
            if name in declared and (kind := declared[name].WhichOneof("encoding")) != "name":
                form = "sparse" if kind == "coo_sparse" else "ragged or composite"
                raise BundleError(
                    f'the {side[:-1]} "{name}" is a {form} tensor, which cannot be served; export a '
                    "signature with dense tensors"
                )
        named = {name: info.name for name, info in declared.items()}
        sides.append({_short(name): named.get(name, name) for name in options[side]} or named)
    return [*sides, dict(getattr(signatures.get(key), "defaults", {}))]


def _refuse_unfed(inputs: dict[str, Any], outputs: dict[str, Any]) -> None:
    """Raise if a request cannot supply an input, or a needed placeholder is not an input."""
    for name, tensor in inputs.items():
        if tensor.dtype in (tf.variant, tf.resource):
            raise BundleError(
                f'the input "{name}" is {tensor.dtype.name}, which a request cannot hold; export a signature '
                "with tensors of numbers or strings"
            )
    if unfed := graphs.unfed_placeholders(outputs.values(), inputs.values()):
        raise BundleError(
            f'the outputs need the placeholder "{unfed[0]}", which is not among the inputs; list them all in '
            "options.inputs"
        )


def _short(name: str) -> str:
    return name.removesuffix(":0")


def _tensor(graph: Any, name: str) -> Any:
    try:
        return graph.get_tensor_by_name(name if ":" in name else f"{name}:0")
    except (KeyError, ValueError):
        likely = [
            *graphs.terminal_tensors(graph),
            *(op.name for op in graph.get_operations() if "Placeholder" in op.type),
        ]
        raise BundleError(unknown("tensor", name, likely[:50])) from None


def _spec(name: str, tensor: Any, has_default: bool = False) -> TensorSpec:
    sizes = None if tensor.shape.rank is None else tensor.shape.as_list()
    dtype = "bytes" if tensor.dtype == tf.string else tensor.dtype.name
    return TensorSpec.of(
        name, dtype, sizes, required=not has_default and tensor.op.type != "PlaceholderWithDefault"
    )


def _to_array(name: str, value: Any) -> Any:
    array = np.asarray(value, dtype=object if isinstance(value, bytes) else None)
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else as_text(name, array)
