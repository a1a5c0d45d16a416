"""Constrained decoding: answers that follow a JSON schema, and tool calls that follow theirs."""
