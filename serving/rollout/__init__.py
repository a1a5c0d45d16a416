"""Judge a new version: by replaying recent requests, and in a canary, a shadow or a probation."""
