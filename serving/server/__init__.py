"""The server process: listening, start-up and shutdown."""
