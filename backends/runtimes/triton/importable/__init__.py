"""This folder goes on `sys.path`, so that the processes that a model starts can import what is in it."""
