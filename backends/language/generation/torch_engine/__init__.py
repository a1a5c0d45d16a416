"""The torch engine: any causal model of transformers, on any device."""
