"""Models that a TensorFlow Serving server runs."""
