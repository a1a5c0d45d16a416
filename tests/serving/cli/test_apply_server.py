"""What `apply` makes of a server that is not of this release."""

import pytest

from serving.cli.apply.server import Server
from serving.client.transport import Connection
from serving.errors import ModelbayError
from settings.apply_file import WantedBackend

VERSION = {"name": "m", "version": "1", "digest": "sha256:a", "implhash": "h", "legacy_implhash": None}
OLDER = {
    "/health": {"ready": True},
    "/api/v1/backends": {"backends": []},
    "/api/v1/models": {"models": [VERSION]},
}


@pytest.fixture
def problems(monkeypatch):
    def problems(answers, reason=None, **keys):
        def call(_connection, _method, path):
            if path not in answers:
                raise ModelbayError("not_found", path)
            return answers[path]

        monkeypatch.setattr(Connection, "call", call)
        server = Server("http://127.0.0.1:1", None, None, reason)
        server.read()
        if server.state:
            server.make_plan([WantedBackend.parse({"id": "b", "model": "m"} | keys)], {}, prune=False)
        server.close()
        return " ".join(server.plan.problems)

    return problems


@pytest.mark.parametrize("health", [{"status": "ok"}, [], "ok"])
def test_another_service_at_the_address_is_a_problem(problems, health):
    assert "not a modelbay server's" in problems({"/health": health})


def test_what_an_older_server_would_refuse_is_found_beforehand(problems):
    assert problems(OLDER) == ""
    assert "too old to take --reason" in problems(OLDER, reason="why")
    assert "too old to have a `policy`" in problems(OLDER, policy={"probation": 5})
