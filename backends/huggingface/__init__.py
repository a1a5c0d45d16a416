"""Read and load Hugging Face folders. Several runtimes and the language tasks share this."""
