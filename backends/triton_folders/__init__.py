"""Triton's model folders: their layout and their config.pbtxt, for the runtimes that load them."""
