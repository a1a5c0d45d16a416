"""Choose each server's token. The file alone never decides where one goes: it may be from a pull request."""

import os

from serving.client.client import Client
from serving.errors import ModelbayError
from settings.apply_file import ServerAddress, normalized_url

_DEFAULT_VARIABLE = "MODELBAY_TOKEN"


def default_url() -> str:
    with Client() as client:
        return client.url


def token_for(address: ServerAddress, default: str | None, *, is_on_command_line: bool) -> str | None:
    """The token in NAME_TOKEN goes only to the address in NAME_URL, or to one that --url gave."""
    variable = address.token_variable or _DEFAULT_VARIABLE
    token = os.environ.get(variable, "").strip()
    if not address.token_variable:
        token = default or token
    elif not token:
        raise ModelbayError("invalid_input", f"set {variable} to the token of {address.url}")

    url_variable = variable.removesuffix("_TOKEN") + "_URL"
    own_url = default_url() if variable == _DEFAULT_VARIABLE else os.environ.get(url_variable, "")
    if token and not is_on_command_line and normalized_url(own_url) != address.url:
        raise ModelbayError(
            "invalid_input",
            f"only the file says that {variable} is for {address.url}, so it was not sent; "
            f"if that is its server, set {url_variable} to that address, or give it with --url",
        )
    return token or None
