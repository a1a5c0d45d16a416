"""Decode the pictures and sounds that requests bring."""
