"""The /v1 routes, for OpenAI's clients and those modelled on them."""
