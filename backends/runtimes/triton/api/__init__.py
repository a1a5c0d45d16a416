"""What Triton's Python backend offers to models. Its names and arguments are Triton's."""
