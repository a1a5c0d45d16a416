"""The inference subprocess, and the messages that it exchanges with the server."""
