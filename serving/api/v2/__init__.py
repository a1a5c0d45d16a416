"""The Open Inference Protocol, for Triton's and KServe's clients."""
