"""PyTorch models: exported programs, TorchScript, and modules with their weights."""
