"""The built-in devices."""
