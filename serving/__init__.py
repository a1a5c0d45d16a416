"""The server, its client and the command. Internal: import from `modelbay`."""
