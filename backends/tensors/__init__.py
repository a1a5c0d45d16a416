"""Tensors: their datatypes, their conversion from JSON and bytes, and batching them for a model."""
