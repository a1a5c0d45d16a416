"""Read the multipart forms of OpenAI's audio routes."""

import io
from collections.abc import Callable
from typing import Any, ClassVar, Literal, Self, TypeVar

from pydantic import Field, model_validator

from serving.api import bodies
from serving.api.file_schemas import FILE
from serving.api.openai.common import Compatible
from serving.api.request import HttpRequest
from serving.concurrency import compute
from serving.errors import ModelbayError
from settings.checking import SettingsError

_HOW_TO_SEND = "send the sound as the multipart field `file`; with curl, use -F file=@NAME"
_MAX_FIELD_BYTES = 1 << 20
_LISTS = ("timestamp_granularities",)


class AudioForm(Compatible):
    """What both routes take, beside the file."""

    language: str | None = None
    """The language that is spoken, as a code such as en. Default: detected from the first 30 seconds."""
    prompt: str | None = None
    """Text for the model to continue, which guides its spelling and style."""
    temperature: float = Field(default=0, ge=0, le=1)
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"

    def granularities(self) -> list[str]:
        """The timestamps that the response format needs."""
        return [] if self.response_format in ("json", "text") else ["segment"]

    def parameters(self) -> dict[str, Any]:
        """The model's parameters. Those that ask for nothing are left out, as not every model takes them."""
        given = {
            "language": self.language,
            "prompt": self.prompt,
            "temperature": self.temperature,
            "timestamp_granularities": self.granularities(),
        }
        return {name: value for name, value in given.items() if value}

    @classmethod
    def described(cls, schema_of: Callable[[type[Self]], dict[str, Any]]) -> dict[str, Any]:
        """The form's schema, for the OpenAPI description."""
        properties = {"file": FILE, **schema_of(cls)["properties"]}
        return {"type": "object", "properties": properties, "required": ["file"]}


class TranscriptionForm(AudioForm):
    neutral: ClassVar = {
        "chunking_strategy": ("auto",),
        **dict.fromkeys(
            ("include", "keywords", "languages", "known_speaker_names", "known_speaker_references"), ()
        ),
    }

    timestamp_granularities: list[Literal["segment", "word"]] = Field(default_factory=list)
    """For verbose_json. Default: segment."""
    stream: bool = False

    @model_validator(mode="after")
    def _check_format(self) -> Self:
        if self.timestamp_granularities and self.response_format != "verbose_json":
            raise SettingsError(
                '"timestamp_granularities" needs the response_format verbose_json', "timestamp_granularities"
            )
        if self.stream and self.response_format not in ("json", "text"):
            raise SettingsError(
                f'"stream" gives only text, not {self.response_format}; use the response_format json or text',
                "stream",
            )
        return self

    def granularities(self) -> list[str]:
        return sorted(set(self.timestamp_granularities)) or super().granularities()


Form = TypeVar("Form", bound=AudioForm)


async def read_form(http: HttpRequest, kind: type[Form]) -> tuple[Form, bytes]:
    """The form's fields, and its file."""
    if http.media_type != "multipart/form-data":
        raise ModelbayError("invalid_input", f"the body is not multipart/form-data; {_HOW_TO_SEND}", "file")
    content = await bodies.read_body(http)
    return await compute(len(content), _parse, content, http.header(b"content-type"), kind)


def _parse(content: bytes, content_type: str, kind: type[Form]) -> tuple[Form, bytes]:
    fields, files = bodies.parse_multipart(io.BytesIO(content), content_type, io.BytesIO, _MAX_FIELD_BYTES)
    sounds = files.poplist("file")
    if len(sounds) > 1:
        raise ModelbayError("invalid_input", f"there are {len(sounds)} files; send one at a time", "file")
    if not sounds or "file" in fields:
        raise ModelbayError("invalid_input", f'"file" is missing, or is text; {_HOW_TO_SEND}', "file")
    if files:
        name = next(iter(files))[:200]
        raise ModelbayError("invalid_input", f'"{name}" came as a file; only "file" may be one', name)

    given: dict[str, Any] = {}
    for key, value in fields.items(multi=True):
        name = key.partition("[")[0][:200]  # Clients write a list as name[], and an object as name[key].
        if not value:
            continue
        if name in _LISTS or "[" in key:
            listed = given.setdefault(name, [])
            if isinstance(listed, list):
                listed.append(value)
                continue
        if given.setdefault(name, value) != value:
            raise ModelbayError("invalid_input", f'"{name}" is given twice; send it once', name)
    return kind.parse(given), sounds[0].read()
