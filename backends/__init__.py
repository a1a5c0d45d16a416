"""Plugins, and what runs inside a worker. Internal: import from `modelbay`."""
