"""TorchServe's model archives."""
