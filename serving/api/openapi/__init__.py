"""The OpenAPI description. None of it is imported until /openapi.json is asked for."""
