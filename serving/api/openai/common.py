"""What the OpenAI-style routes share: naming a backend as `model`, and asking it."""

import asyncio
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from typing import Annotated, Any, ClassVar, Self, TypeVar

import msgspec
from msgspec import Struct
from pydantic import BeforeValidator, ValidationError, model_validator

from backends.messages import Item, Outcome
from serving.api.openai import field_errors
from serving.api.predict import new_request
from serving.api.request import HttpRequest
from serving.api.routing import Routes
from serving.concurrency import LARGE
from serving.errors import ModelbayError
from serving.lifecycle.backend import Backend
from serving.pool.request import Answer, Request
from serving.service import Service
from settings.checking import Record, SettingsError

T = TypeVar("T")

routes = Routes()

# What clients send when their user has named no model.
_DEFAULT_NAMES = {
    "embedding": ("text-embedding-ada-002",),
    "text-generation": ("codegen", "copilot-codex", "gpt-3.5-turbo", "gpt-3.5-turbo-instruct"),
    "decision": ("jev-latest",),
    "automatic-speech-recognition": ("whisper-1",),
}


def _refuse_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("expected a whole number, not true or false")
    return value


WholeNumber = Annotated[int, BeforeValidator(_refuse_bool)]
"""5.0 is 5, but true is not 1."""


class Compatible(Record):
    """A request in another API's shape. What is not honoured is refused, unless it asks for nothing."""

    neutral: ClassVar[Mapping[str, tuple[Any, ...]]] = {}
    """Keys that are not supported, each with the values that ask for nothing, and so are accepted."""
    ignored: ClassVar[tuple[str, ...]] = ("user",)
    """Keys that only tag a request, and do not bear on its answer."""

    model: str | None = None
    """A backend's id or alias. It may be left out if only one backend has the task."""

    @model_validator(mode="before")
    @classmethod
    def _drop_what_asks_nothing(cls, given: Mapping[str, Any]) -> Any:
        for key, harmless in cls.neutral.items():
            if given.get(key) not in (None, *harmless):
                raise SettingsError(f'"{key}" is not supported; leave it out', key)
        dropped = (*cls.neutral, *cls.ignored)
        return {key: value for key, value in given.items() if value is not None and key not in dropped}

    @classmethod
    def parse(cls, given: Any) -> Self:
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise field_errors.first_fault(error, given) from None

    def sent_keys(self, **renamed: str) -> dict[str, str]:
        """The keys that were sent, by the model's name for each. `renamed` gives the names that differ."""
        sent = self.model_fields_set
        return {key: key for key in sent} | {name: key for name, key in renamed.items() if key in sent}

    def chosen(self, *keys: str) -> dict[str, Any]:
        """The values of those keys that were sent."""
        return self.model_dump(include=self.model_fields_set & {*keys})


async def find(service: Service, http: HttpRequest, name: str | None, task: str) -> Backend:
    """The backend that a request names, or else the only one with this task."""

    async def task_of(backend: Backend) -> str | None:
        http.admit(backend.id)  # A lazy one may have to load first.
        return await backend.learn_task()

    if backend := service.named(name, http.caller) if name else None:
        if await task_of(backend) not in (None, task):
            hint = "; set `task: decision` on a copy of it" if task == "decision" else ""
            message = f'the task of "{backend.id}" is {backend.task}, and this route needs {task}{hint}'
            raise ModelbayError("invalid_input", message, "model")
        return backend

    visible = service.visible_backends(http.caller)
    able = [backend for backend in visible if backend.task == task]
    unknown = [backend for backend in visible if not backend.task and backend.ready]
    if not name or name in _DEFAULT_NAMES.get(task, ()):
        if not able and len(unknown) == 1 and await task_of(unknown[0]) == task:
            return unknown[0]
        if len(able) == 1:
            return able[0]
    else:
        http.caller.require_backend(name)
    if not service.started:
        raise ModelbayError("not_ready", "the server is starting")
    problem = f"there is no model {name[:200]!r}" if name else "the request names no model"
    choice = f"choose from: {_ids(able)}" if able else f"no backend has the task {task}"
    if unknown:
        choice += f"; or name a lazy one that has not loaded yet: {_ids(unknown)}"
    raise ModelbayError("model_not_found", f"{problem}; {choice}", "model")


def _ids(backends: list[Backend]) -> str:
    return ", ".join(backend.id for backend in backends)


def one_or_several(given: str | list[Any], field: str) -> tuple[list[Any], bool]:
    """The inputs, and whether they came as a list. A list of numbers is one input's token ids."""
    if given == []:
        raise ModelbayError("invalid_input", f'"{field}" is an empty list', field)
    if isinstance(given, list) and not isinstance(given[0], int):
        return given, True
    return [given], False


def over_max_queue(backend: Backend, key: str) -> ModelbayError:
    limit = backend.settings.max_queue
    message = f"{key}: there are more inputs than max_queue ({limit}); ask for fewer at once"
    return ModelbayError("too_large", message, key)


async def request_for(
    http: HttpRequest,
    backend: Backend,
    values: Iterable[Any],
    parameters: Mapping[str, Any],
    field: str,
    *,
    listed: bool,
    output_type: Any,
    keys: Mapping[str, str],
) -> Request:
    """Items may repeat a part of the body, such as a query, so they are charged for as they are made."""
    permit = http.admit(backend.id)
    items: list[Item] = []
    for value in values:
        if len(items) == backend.settings.max_queue:
            raise over_max_queue(backend, field)
        content = msgspec.json.encode(value)
        permit.charge(len(content))
        items.append(Item(content, is_json=True))
        if len(content) > LARGE:
            await asyncio.sleep(0)  # Let other requests run.
    request = new_request(http, backend, items, parameters, listed, field)
    request.output_type = output_type
    request.keys = keys
    return request


def decoded(outcome: Outcome, kind: type[T]) -> T:
    return msgspec.json.decode(outcome.output, type=kind)


def outputs(answer: Answer, kind: type[T]) -> Iterator[T]:
    return (decoded(outcome, kind) for outcome in answer.outcomes)


class Model(Struct, kw_only=True):
    id: str
    object: str = "model"
    created: int
    owned_by: str = "modelbay"
    model_version: str
    task: str | None
    max_model_len: int | None
    dimensions: int | None
    modalities: list[str]


class NamedModel(Struct):
    name: str
    description: str
    release_date: str


class Models(Struct, kw_only=True):
    """`data` is for OpenAI's clients, and `models` for TypeSafe's."""

    object: str = "list"
    data: list[Model]
    models: list[NamedModel]


@routes("GET", "/v1/models", access="predict")
async def list_served_models(service: Service, http: HttpRequest) -> Models:
    """Every backend, under its id and each alias."""
    listing = Models(data=[], models=[])
    for backend in service.statuses(http.caller):
        if not (version := backend.model):
            continue
        ref, facts = f"{version.name}:{version.version}", backend.facts
        for name in dict.fromkeys((backend.id, *backend.settings["aliases"])):
            listing.models.append(
                NamedModel(name, f"{ref} ({backend.task or 'not loaded yet'})", version.created[:10])
            )
            listing.data.append(
                Model(
                    id=name,
                    created=int(datetime.fromisoformat(version.created).timestamp()),
                    model_version=ref,
                    task=backend.task,
                    max_model_len=facts.get("max_model_len"),
                    dimensions=facts.get("dimensions"),
                    modalities=facts.get("modalities", []),
                )
            )
    return listing


@routes("GET", "/v1/models/<path:model>", access="predict")
async def read_served_model(service: Service, http: HttpRequest, model: str) -> Model:
    """One backend, by its id or an alias."""
    for served in (await list_served_models(service, http)).data:
        if served.id == model:
            return served
    http.caller.require_backend(model)
    raise ModelbayError(
        "model_not_found", f"there is no model {model[:200]!r}; /v1/models lists them", "model"
    )
