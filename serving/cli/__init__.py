"""The `modelbay` command."""
