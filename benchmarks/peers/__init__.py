"""modelbay beside the servers that people would pick instead, on the same cores in the same run."""
