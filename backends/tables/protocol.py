"""How the server marks a request to MLflow's /invocations for the worker. It needs no NumPy."""

INVOCATION = "invocation"
"""The parameter whose value is the body's media type. The item is the body, as it came."""

JSON_TYPE = "application/json"
CSV_TYPE = "text/csv"
