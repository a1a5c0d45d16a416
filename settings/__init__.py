"""Typed settings. Internal: import from `modelbay`."""
