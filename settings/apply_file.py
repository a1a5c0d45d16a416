"""The file that `modelbay apply` reads: backends, and the servers that should run them."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, field_validator, model_validator

from settings.checking import Record, SettingsError
from settings.loading import read_settings_file
from settings.policy import Policy
from settings.server import Declaration


class WantedBackend(Declaration):
    """A declaration, with the keys that only `apply` takes."""

    digest: str | None = None
    """Refuse other content."""
    strategy: Literal["overlap", "replace"] = "overlap"
    """How a switch or a change brings in new workers."""
    policy: Policy = Field(default_factory=Policy)
    """The keys to set. The others stay as they are."""

    @field_validator("digest")
    @classmethod
    def _check_digest(cls, given: str | None) -> str | None:
        if given is None:
            return None
        if not (found := re.fullmatch(r"(?:sha256:)?([0-9a-f]{64})", given.lower())):
            raise ValueError("give sha256: and all 64 hexadecimal digits, as `apply --dry-run` prints them")
        return f"sha256:{found[1]}"

    @field_validator("policy")
    @classmethod
    def _refuse_resets(cls, policy: Policy) -> Policy:
        """A server does not show its default policy, so a reset could not be told from a difference."""
        for key, value in policy.model_dump(exclude_unset=True).items():
            if value is None:
                raise ValueError(f"give {key} a value, or reset it with `modelbay policy ID {key}=default`")
        return policy


def normalized_url(given: str) -> str:
    return (given if "://" in given else f"http://{given}").strip().rstrip("/")


class ServerAddress(Record):
    url: str
    token_variable: str | None = None
    """The environment variable that holds its token. Default: --token, or MODELBAY_TOKEN."""

    @model_validator(mode="before")
    @classmethod
    def _from_short_form(cls, given: Any) -> Any:
        if isinstance(given, Mapping) and "token" in given:
            raise ValueError("keep the token out of the file; name its variable with token_variable")
        return {"url": given} if isinstance(given, str) else given

    @field_validator("url")
    @classmethod
    def _normalize(cls, given: str) -> str:
        url = normalized_url(given)
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise ValueError("give a server's address, such as https://models.example.com")
        if "@" in parts.netloc:
            raise ValueError("keep passwords out of the address; name a token's variable with token_variable")
        return url

    @field_validator("token_variable")
    @classmethod
    def _check_variable(cls, name: str | None) -> str | None:
        """Capitals only, so that a token put here by mistake is refused without being printed."""
        if name is not None and not re.fullmatch(r"[A-Z][A-Z0-9_]*_TOKEN", name):
            raise ValueError(
                "give a variable's name in capitals, without $ and ending in _TOKEN, such as PROD_TOKEN"
            )
        return name


class ApplyFile(Record):
    backends: tuple[WantedBackend, ...]
    servers: tuple[ServerAddress, ...] = ()

    @model_validator(mode="after")
    def _refuse_repeats(self) -> Self:
        owners: dict[str, str] = {}
        for backend in self.backends:
            if backend.id in owners:
                raise ValueError(f'backends: the id "{backend.id}" is declared twice')
            owners[backend.id] = backend.id
        for backend in self.backends:
            for alias in backend.aliases:
                if (owner := owners.setdefault(alias, backend.id)) != backend.id:
                    raise ValueError(f'backends: "{alias}" would name both "{owner}" and "{backend.id}"')
        urls = [server.url for server in self.servers]
        for url in urls:
            if urls.count(url) > 1:
                raise ValueError(f"servers: {url} is listed twice")
        return self


def read_apply_file(file: Path) -> tuple[ApplyFile, list[str]]:
    """Also return the keys that were passed over: a server's own settings, if it is a settings file."""
    content = read_settings_file(file, more_keys=["servers"])
    if not content.get("backends"):  # With --prune, an empty list would stop everything.
        raise SettingsError(f"{file} declares no backend; list each under `backends:`, as `- id: ...`")
    own = {key: content[key] for key in ApplyFile.model_fields if key in content}
    for key, entries in own.items():
        if not entries or not isinstance(entries, list):
            raise SettingsError(f"{file}: `{key}:` must be a list, with a dash before each entry")
    try:
        return ApplyFile.parse(own), [key for key in content if key not in own]
    except SettingsError as error:
        raise SettingsError(f"{file}: {error}", error.key) from None
