"""One backend: what it runs, how that changes, and which pool gets each request."""
