"""The openvino engine: Llama-like models on the CPU, with OpenVINO's kernels and paged attention."""

import sys

# Importing openvino sends a usage event, unless this package cannot be imported.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
