"""TypeSafe's routes: typed questions about a state, answered with probabilities."""

from typing import Any

from msgspec import Struct
from pydantic import Field

from serving.api.openai.common import Compatible, find, outputs, request_for
from serving.api.request import HttpRequest
from serving.api.routing import Routes
from serving.errors import ModelbayError
from serving.predictions import Timing, timing_of
from serving.service import Service
from settings.checking import Record

routes = Routes()

MAX_DECISIONS = 1024
DECIDES: dict[str, Any] = {"access": "predict", "invalid_status": 422}

State = str | dict[str, Any] | list[Any]


class _WithQuestions(Compatible):
    questions: dict[str, dict[str, Any]] = Field(min_length=1)
    """By name. Each has a `type` (choice, noul or score), `instructions` and `criteria`."""


class Decide(_WithQuestions):
    state: State


class NamedState(Record):
    id: str | int
    state: State


class DecideMany(_WithQuestions):
    states: list[NamedState] = Field(min_length=1, fail_fast=True)


class _Output(Struct):
    answers: dict[str, Any]
    calibration: dict[str, float] | None = None
    prompt_sha256: str | None = None


class Tokens(Struct):
    input_tokens: int
    output_tokens: int


def _usage(counts: dict[str, int]) -> Tokens:
    return Tokens(counts.get("input_tokens", 0), counts.get("output_tokens", 0))


class Decision(Struct):
    model: str
    model_version: str
    answers: dict[str, Any]
    usage: Tokens
    timing: Timing
    calibration: dict[str, float] | None
    prompt_sha256: str | None


class Result(Struct):
    id: str | int
    answers: dict[str, Any]
    usage: Tokens
    prompt_sha256: str | None


class Decisions(Struct):
    model: str
    model_version: str
    results: list[Result]
    usage: Tokens
    timing: Timing
    calibration: dict[str, float] | None


@routes("POST", "/v1/systemone", **DECIDES)
async def decide(service: Service, http: HttpRequest, body: Decide) -> Decision:
    """Answer questions about one state."""
    backend = await find(service, http, body.model, "decision")
    value = {"state": body.state, "questions": body.questions}
    request = await request_for(
        http, backend, [value], {}, "questions", listed=False, output_type=_Output, keys=body.sent_keys()
    )
    answer = await backend.predict(request)
    [output] = outputs(answer, _Output)
    return Decision(
        model=backend.id,
        model_version=answer.version.manifest.ref,
        answers=output.answers,
        usage=_usage(answer.usage),
        timing=timing_of(answer, http.started),
        calibration=output.calibration,
        prompt_sha256=output.prompt_sha256,
    )


@routes("POST", "/v1/decision/batches", **DECIDES)
async def decide_many(service: Service, http: HttpRequest, body: DecideMany) -> Decisions:
    """Answer one set of questions about several states."""
    if (count := len(body.states) * len(body.questions)) > MAX_DECISIONS:
        message = (
            f'"states" times "questions" is {count}, and a batch takes {MAX_DECISIONS} decisions; split it'
        )
        raise ModelbayError("invalid_input", message, "states")
    if len({entry.id for entry in body.states}) < len(body.states):
        raise ModelbayError("invalid_input", '"states" has one id twice; give each its own', "states")
    backend = await find(service, http, body.model, "decision")
    values = ({"state": entry.state, "questions": body.questions} for entry in body.states)
    keys = body.sent_keys(state="states")
    request = await request_for(
        http, backend, values, {}, "states", listed=True, output_type=_Output, keys=keys
    )
    answer = await backend.predict(request)
    decided = [*outputs(answer, _Output)]
    results = [
        Result(state.id, output.answers, _usage(outcome.usage), output.prompt_sha256)
        for state, output, outcome in zip(body.states, decided, answer.outcomes, strict=True)
    ]
    timing, version = timing_of(answer, http.started), answer.version.manifest.ref
    return Decisions(backend.id, version, results, _usage(answer.usage), timing, decided[0].calibration)
