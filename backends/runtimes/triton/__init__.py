"""Triton's Python models."""
