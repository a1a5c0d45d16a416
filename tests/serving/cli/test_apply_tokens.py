"""Where `apply` sends a token."""

import json
import os

import pytest

from serving.cli.apply.tokens import token_for
from settings.apply_file import ServerAddress
from tests.servers import refused, run

OURS, OTHER = "http://127.0.0.1:1", "http://127.0.0.1:2"


@pytest.fixture
def token(monkeypatch):
    def token(url, variable=None, *, flag=None, is_on_command_line=False, **variables):
        monkeypatch.setattr(os, "environ", variables)
        address = ServerAddress(url=url, token_variable=variable)
        return token_for(address, flag, is_on_command_line=is_on_command_line)

    return token


def test_a_token_goes_to_its_own_address_or_to_one_on_the_command_line(token):
    assert token(OURS, "PROD_TOKEN", PROD_TOKEN="t", PROD_URL="127.0.0.1:1/") == "t"
    assert token(OURS, "PROD_TOKEN", PROD_TOKEN="t", is_on_command_line=True) == "t"
    assert token(OURS, MODELBAY_TOKEN="t", MODELBAY_URL=OURS) == "t"
    assert token("127.0.0.1:8080", flag="f", MODELBAY_TOKEN="t") == "f"
    assert token(OTHER) is None


@pytest.mark.parametrize("variable", [None, "MODELBAY_TOKEN", "PROD_TOKEN", "HF_TOKEN"])
def test_the_file_alone_cannot_direct_a_token(token, variable):
    tokens = dict.fromkeys(("MODELBAY_TOKEN", "PROD_TOKEN", "HF_TOKEN"), "t")
    with refused("invalid_input", f"is for {OTHER}, so it was not sent"):
        token(OTHER, variable, MODELBAY_URL=OURS, PROD_URL=OURS, **tokens)


def test_the_command_refuses_before_it_asks_any_server(tmp_path):
    file = tmp_path / "models.yaml"
    file.write_text(json.dumps({"servers": [OURS, OTHER], "backends": [{"id": "b", "model": "m"}]}))
    result = run("apply", file, "--dry-run", "--token", "t", MODELBAY_URL=OURS)
    assert (result.returncode, result.stdout, "so it was not sent" in result.stderr) == (1, "", True)
