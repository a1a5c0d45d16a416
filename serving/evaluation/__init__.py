"""Score versions on a backend's labelled set."""
