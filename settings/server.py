"""The server's own settings."""

import hashlib
import ipaddress
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

import platformdirs
from pydantic import ByteSize, Field, JsonValue, ValidationInfo, field_validator, model_validator

from settings.backend import BackendId, BackendSettings
from settings.checking import Record, in_words
from settings.policy import Policy

Token = Annotated[str, Field(pattern=r"^[!-~]+$"), in_words("use ASCII characters, but no space")]
_Source = Annotated[str, Field(pattern=r"^[^\x00]*$"), in_words("it holds a NUL character; remove that")]
Size = Annotated[ByteSize, Field(gt=0)]

PATHS = ("storage", "identity", "memory_folder", "tls_certificate", "tls_key")

_COLLECTOR_URL = re.compile(r"https?://([\w.-]+|\[[0-9a-fA-F:.]+\])(:\d{1,5})?(/[\w.~%/-]*)?", re.ASCII)
_PREFIX = re.compile(r"(/[A-Za-z0-9_~-][A-Za-z0-9._~-]*)*")
# Requests are accepted with or without the prefix, so no route may start with it.
_RESERVED_PREFIX = re.compile(
    r"/api|/(api/v1|v1|v2|health|metrics|console|copilot_internal|openapi\.json)(/.*)?"
)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _is_number(annotation: Any) -> bool:
    return annotation in (int, int | None, float, ByteSize, Size | None)


class Declaration(BackendSettings):
    """A backend declared in the settings file."""

    id: BackendId
    model: str | None = None
    """The model to serve, as name[:version] in the registry."""
    source: _Source | None = None
    """A folder, archive, model file, hf:org/name, or s3:// or https:// URL to import."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.model is None) == (self.source is None):
            raise ValueError('give either "model" (already in the registry) or "source" (to import)')
        BackendSettings().changed(self.given())
        return self


class ServerSettings(Record):
    """The settings of one server. docs/settings.md describes each key."""

    host: str = Field(default="127.0.0.1", min_length=1)
    port: int = Field(default=8080, ge=0, le=65535)
    grpc_port: int | None = Field(default=None, ge=0, le=65535)
    tls_certificate: Path | None = None
    tls_key: Path | None = None
    path_prefix: str = ""
    cluster: str | None = None
    storage: Path = Field(default_factory=lambda: platformdirs.user_data_path("modelbay"))
    token: Token | None = Field(default=None, repr=False)
    token_sha256: str | None = Field(default=None, repr=False)
    predict_token: Token | None = Field(default=None, repr=False)
    public_metrics: bool = False
    allowed_hosts: tuple[str, ...] = ()
    log_format: Literal["text", "json"] = "text"
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    max_requests: int = Field(default=10_000, ge=1, le=1_000_000)
    max_body_size: Size = ByteSize(64 << 20)
    max_queue_size: Size = ByteSize(512 << 20)
    client_timeout: float = Field(default=30, ge=0.1, le=24 * 3600)
    max_bundle_size: Size = ByteSize(256 << 30)
    max_bundle_files: int = Field(default=20_000, ge=1)
    max_json_depth: int = Field(default=100, ge=2, le=200)
    max_image_pixels: int = Field(default=210_000_000, ge=1, le=10**12)
    max_audio_seconds: float = Field(default=4 * 3600, gt=0, le=366 * 24 * 3600)
    max_video_seconds: float = Field(default=3600, gt=0, le=366 * 24 * 3600)
    max_video_frames: int = Field(default=256, ge=1, le=100_000)
    max_jobs: int = Field(default=10_000, ge=1, le=1_000_000)
    max_jobs_size: Size = ByteSize(1 << 30)
    job_ttl: float = Field(default=24 * 3600, gt=0, le=366 * 24 * 3600)
    memory_budget: Size | None = None
    traces_endpoint: str | None = None
    identity: Path = Field(default_factory=lambda: platformdirs.user_config_path("modelbay") / "identity.txt")
    memory_folder: Path = Path("/dev/shm")
    environments: dict[BackendId, Path] = Field(default_factory=dict)
    build_environments: bool = True
    runtimes: dict[str, dict[str, JsonValue]] = Field(default_factory=dict)
    policy: Policy = Field(default_factory=Policy)
    backends: tuple[Declaration, ...] = ()

    @property
    def admin_token_hash(self) -> bytes | None:
        if self.token:
            return hashlib.sha256(self.token.encode()).digest()
        return bytes.fromhex(self.token_sha256) if self.token_sha256 else None

    @field_validator("token_sha256")
    @classmethod
    def _check_hash(cls, given: str | None) -> str | None:
        if given is not None and not re.fullmatch(r"[0-9a-fA-F]{64}", given):
            raise ValueError('give the 64 hexadecimal digits that `printf %s "$TOKEN" | sha256sum` prints')
        if given and given.lower() == hashlib.sha256().hexdigest():
            raise ValueError("this is the hash of an empty token")
        return given

    @field_validator(*PATHS)
    @classmethod
    def _absolute(cls, path: Path | None) -> Path | None:
        return path and path.expanduser().absolute()

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_booleans(cls, given: Any, info: ValidationInfo) -> Any:
        """Refuse true and false for a number: `max_requests: yes` would otherwise be a limit of one."""
        if isinstance(given, bool) and _is_number(cls.model_fields[str(info.field_name)].annotation):
            raise ValueError(f"give a number, not {str(given).lower()}")
        return given

    @field_validator("cluster")
    @classmethod
    def _check_cluster_address(cls, address: str | None) -> str | None:
        """Accept only a Ray client address.

        With any other form, Ray would start a cluster of its own, or end the server with its head node.
        """
        if address is not None and not re.fullmatch(r"ray://[\w.:\[\]-]+:\d{1,5}", address):
            raise ValueError("give the address of Ray's client server, such as ray://head:10001")
        return address

    @field_validator("traces_endpoint")
    @classmethod
    def _complete_traces_endpoint(cls, given: str | None) -> str | None:
        """Give the URL that spans are posted to."""
        if given is None:
            return None
        if not _COLLECTOR_URL.fullmatch(given):
            raise ValueError(
                "give the URL of an OTLP/HTTP collector, such as http://localhost:4318, without a query or a "
                "password; credentials go in OTEL_EXPORTER_OTLP_HEADERS"
            )
        if urlsplit(given).port == 0:  # Reading it refuses a port above 65535.
            raise ValueError("the port cannot be 0; OTLP/HTTP's usual one is 4318")
        return given.rstrip("/").removesuffix("/v1/traces") + "/v1/traces"

    @field_validator("path_prefix")
    @classmethod
    def _normalize_prefix(cls, given: str) -> str:
        prefix = f"/{given.strip('/')}".rstrip("/")
        if not _PREFIX.fullmatch(prefix):
            raise ValueError("give a path of letters, digits and ._~-, such as /models")
        if _RESERVED_PREFIX.fullmatch(prefix):
            raise ValueError(
                f"{prefix} clashes with the server's own routes; choose another, or have the proxy strip it"
            )
        return prefix

    @field_validator("environments")
    @classmethod
    def _all_absolute(cls, paths: dict[str, Path]) -> dict[str, Path]:
        """Make the paths absolute without resolving links: a virtual environment's interpreter is one."""
        return {name: path.expanduser().absolute() for name, path in paths.items()}

    @field_validator("log_format", "log_level", mode="before")
    @classmethod
    def _lowercase(cls, word: Any) -> Any:
        return word.lower() if isinstance(word, str) else word

    @field_validator("allowed_hosts", mode="before")
    @classmethod
    def _comma_separated(cls, hosts: Any) -> Any:
        return hosts.replace(",", " ").split() if isinstance(hosts, str) else hosts

    @model_validator(mode="after")
    def _check(self) -> Self:
        admin_hash = self.admin_token_hash
        if self.token_sha256 and admin_hash != bytes.fromhex(self.token_sha256):
            raise ValueError("token and token_sha256 are for different tokens; give only one")
        if not admin_hash and not is_loopback(self.host):
            raise ValueError(
                f"listening on {self.host} needs a token, because whoever can import a bundle can run "
                "code here; set MODELBAY_TOKEN"
            )
        if self.predict_token and admin_hash in (None, hashlib.sha256(self.predict_token.encode()).digest()):
            raise ValueError("predict_token needs an admin token that differs from it; set MODELBAY_TOKEN")
        if self.grpc_port and self.grpc_port == self.port:
            raise ValueError("grpc_port must differ from port")
        if self.memory_budget and self.cluster:
            raise ValueError(
                "memory_budget is for workers on this machine, not for a cluster; remove it, "
                "and give each backend a memory_limit"
            )
        if self.tls_key and not self.tls_certificate:
            raise ValueError("tls_key needs a tls_certificate")
        ids = [backend.id for backend in self.backends]
        for id in ids:
            if ids.count(id) > 1:
                raise ValueError(f'backends: the id "{id}" is declared twice')
        return self
