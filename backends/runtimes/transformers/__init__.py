"""Hugging Face models, on transformers."""
