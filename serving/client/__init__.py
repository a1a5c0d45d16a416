"""The Python client. It runs in users' programs, so it imports neither `settings` nor `storage`."""
