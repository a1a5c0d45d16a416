"""Open ONNX Runtime sessions that stay on the provider that was asked for."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnxruntime

from backends.engines.lanes import Lanes
from backends.errors import BundleError
from backends.plugins.context import OnnxProvider

_CPU = "CPUExecutionProvider"


def open_session(
    model: Path | bytes,
    providers: Sequence[OnnxProvider],
    threads: int,
    weights: Mapping[str, Any] | None = None,
) -> Any:
    """Open a session with fallback disabled, and raise if the first provider did not load.

    By default, ONNX Runtime moves to the CPU when a provider fails, at load or in a later run.
    """
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Idle threads must not spin between runs: the server needs the cores too.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # Within a run, they spin only for the next operator: another worker may be waiting for the core.
    options.add_session_config_entry("session.intra_op.spin_duration_us", "30")
    if weights:  # The session copies them, so `values` need not outlive this function.
        values = [*map(onnxruntime.OrtValue.ortvalue_from_numpy, weights.values())]
        options.add_external_initializers([*weights], values)
    session = onnxruntime.InferenceSession(model, options, [*providers, (_CPU, {})], enable_fallback=0)
    session.disable_fallback()  # For releases that ignore the argument.
    if providers and providers[0][0] not in session.get_providers():
        raise BundleError(f"ONNX Runtime's {providers[0][0]} did not load")
    return session


class LaneSession:
    """A model on the CPU that uses all threads for a lone run, and one for a run in a lane."""

    def __init__(
        self, model: bytes, threads: int, lanes: Lanes | None, weights: Mapping[str, Any] | None = None
    ) -> None:
        self._session = open_session(model, [], threads, weights)
        self._lanes = lanes
        self._for_lanes = open_session(model, [], 1, weights) if lanes else self._session

    def run(self, inputs: Mapping[str, Any]) -> Any:
        if self._lanes is None or not self._lanes.in_lane:
            return self._session.run(None, inputs)
        with self._lanes.in_parallel():
            return self._for_lanes.run(None, inputs)
