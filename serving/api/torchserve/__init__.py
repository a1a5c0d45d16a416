"""TorchServe's inference routes, for any backend."""
