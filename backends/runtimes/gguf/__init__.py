"""The gguf runtime: a causal language model in one GGUF file."""
