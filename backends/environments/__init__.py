"""Build a Python environment from a bundle's requirements, on the machine where its worker runs."""
