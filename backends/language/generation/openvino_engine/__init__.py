"""The openvino engine: Llama-like models on the CPU, with OpenVINO's kernels and paged attention."""
