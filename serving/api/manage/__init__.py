"""The management routes and the console, which Flask serves."""
