"""The fault suite. `make chaos` runs it at full length, and `make test-all` briefly."""
