"""schemathesis, against the server's own description of its API."""

import hypothesis
import pytest
import schemathesis
from schemathesis.specs.openapi import checks

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

CONFORMANCE = [
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_schema_conformance,
]
# Valid values of these would start hundreds of processes, or keep a request waiting.
COSTLY = ("workers", "timeout", "worker_timeout", "load_timeout", "memory_limit")


def test_every_answer_is_as_described_and_none_is_a_fault_of_the_servers(launch, puppet, scale, seed):
    server = launch()
    schema, statuses = schemathesis.openapi.from_dict(server.http.get("/openapi.json").json()), set()
    real = {"id": "b", "model": "m", "version": "1", "job": "j"}

    def aim(case):
        """At things that exist. Left alone, it would see little but 404."""
        case.path_parameters = {key: real.get(key, value) for key, value in case.path_parameters.items()}
        if isinstance(case.body, dict) and "model" in case.body:
            case.body["model"] = "b" if case.path.startswith("/v1") else "m:2"

    def check(case):
        reply = case.call(base_url=server.url)
        statuses.add(reply.status_code)
        assert b"internal_error" not in reply.content
        case.validate_response(reply, checks=CONFORMANCE)

    for operation in (each.ok() for each in schema.get_all_operations()):
        server.add(puppet({"labels": ["a", "b"], "version": 1}, mark=1), "m")
        server.add(puppet({"labels": ["a", "b"], "version": 2}, mark=2), "m")
        server.client.start("b", "m:1")
        server.client.submit("b", 1, job="j")
        modes = [operation.as_strategy(generation_mode=each) for each in schemathesis.GenerationMode]

        @hypothesis.seed(seed)
        @hypothesis.settings(
            max_examples=scale(8, 100),
            deadline=None,
            database=None,
            suppress_health_check=list(hypothesis.HealthCheck),
        )
        @hypothesis.given(hypothesis.strategies.one_of(modes), hypothesis.strategies.booleans())
        def probe(case, aimed):
            if aimed:
                aim(case)
            for key in COSTLY if isinstance(case.body, dict) else ():
                if isinstance(case.body.get(key), int | float | str):
                    del case.body[key]
            check(case)

        if operation.label == "POST /api/v1/backends/{id}/jobs":  # Chance alone seldom makes a valid one.
            check(
                operation.Case(path_parameters={"id": "b"}, body={"input": 1}, media_type="application/json")
            )
        probe()
        for backend in server.client.backends():
            server.client.stop(backend["id"])
    assert {200, 202, 400, 404} <= statuses
