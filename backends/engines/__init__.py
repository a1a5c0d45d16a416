"""What several runtimes and tasks share of ONNX Runtime and OpenVINO."""
