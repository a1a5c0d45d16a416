"""Read the public surface from outside, as lines of `thing: fact`, and compare it with the last release's.

A thing's name is a path, divided by spaces and dots. Nothing here may import an internal module, so that any
of them can move.
"""
