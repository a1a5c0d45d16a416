"""Embeddings, rerank, generation and decisions."""
