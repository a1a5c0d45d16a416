"""Stand-ins for hardware and servers that the tests cannot have."""
