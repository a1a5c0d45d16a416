"""The registry and the state database. Internal: import from `modelbay`."""
