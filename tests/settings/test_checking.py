"""A value in the wrong form gets its rule in words."""

import pytest

from settings.backend import BackendSettings
from settings.checking import SettingsError
from settings.keys import KeySettings
from settings.server import ServerSettings


@pytest.mark.parametrize(
    ("record", "given", "message"),
    [
        (BackendSettings, {"device": "GPU 0"}, "device: give a device in lower case, such as auto"),
        (BackendSettings, {"device": 0}, "device: Input should be a valid string"),
        (BackendSettings, {"environment": "a b"}, "environment: use up to 128 letters"),
        (BackendSettings, {"aliases": ["a b"]}, "aliases.0: use 1 to 200 ASCII characters"),
        (KeySettings, {"name": "a b", "role": "read"}, "name: use up to 128 letters"),
        (KeySettings, {"name": "a", "role": "read", "backends": ["a/b"]}, "backends.0: give a backend's id"),
        (ServerSettings, {"token": "a b"}, "token: use ASCII characters, but no space"),
    ],
)
def test_an_error_gives_the_rule_and_not_the_pattern(record, given, message):
    with pytest.raises(SettingsError) as refusal:
        record.parse(given)
    assert str(refusal.value).startswith(message)


def test_the_schema_keeps_the_pattern():
    assert BackendSettings.model_json_schema()["properties"]["device"]["pattern"].startswith("^[a-z]")
