"""Conversations: their messages and tools, and the template that makes a prompt of them."""
