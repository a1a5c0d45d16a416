"""What a worker does: build a model from its plugins, and run requests through it."""
