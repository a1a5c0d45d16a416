"""SemIf's decisions. Each is one `choice` question of the decision task."""

from collections.abc import Sequence

from msgspec import Struct
from pydantic import Field

from serving.api.openai.common import Compatible, find, outputs, request_for
from serving.api.openai.decisions import DECIDES, MAX_DECISIONS, State
from serving.api.request import HttpRequest
from serving.api.routing import Routes
from serving.errors import ModelbayError
from serving.predictions import Timing, timing_of
from serving.service import Service
from settings.checking import Record

routes = Routes()


class DecisionOption(Record):
    id: str | int
    description: State | None = None


class DecisionQuestion(Record):
    id: str | int
    question: State
    options: list[DecisionOption] = Field(min_length=1, fail_fast=True)


class DecideOne(Compatible, DecisionQuestion):
    state: State


class DecideShared(Compatible):
    state: State
    decisions: list[DecisionQuestion] = Field(min_length=1, max_length=MAX_DECISIONS, fail_fast=True)


class _ChoiceAnswer(Struct):
    choice: str
    probabilities: dict[str, float]
    confidence: float


class _Output(Struct):
    answers: dict[str, _ChoiceAnswer]
    prompt_sha256: str | None = None


class Chosen(Struct):
    id: str | int
    choice: str | int
    probabilities: dict[str, float]
    confidence: float
    prompt_sha256: str | None
    timing: Timing
    model_version: str


class SharedResults(Struct):
    results: list[Chosen]


@routes("POST", "/decide", **DECIDES)
async def decide_one(service: Service, http: HttpRequest, body: DecideOne) -> Chosen:
    """Choose among options, for one question about a state."""
    [result] = await _choose(service, http, body, [body], "options")
    return result


@routes("POST", "/decide/shared", **DECIDES)
async def decide_shared(service: Service, http: HttpRequest, body: DecideShared) -> SharedResults:
    """Make several decisions about one state, which is read once."""
    _refuse_repeats([decision.id for decision in body.decisions], "decisions", "decisions")
    return SharedResults(await _choose(service, http, body, body.decisions, "decisions"))


async def _choose(
    service: Service,
    http: HttpRequest,
    body: DecideOne | DecideShared,
    decisions: Sequence[DecisionQuestion],
    key: str,
) -> list[Chosen]:
    """`key` is the body's key that holds the options."""
    questions = {}
    for decision in decisions:
        _refuse_repeats([option.id for option in decision.options], "options", key)
        criteria = {str(option.id): option.description for option in decision.options}
        questions[str(decision.id)] = {
            "type": "choice",
            "instructions": decision.question,
            "criteria": criteria,
        }
    backend = await find(service, http, body.model, "decision")
    value = {"state": body.state, "questions": questions}
    request = await request_for(
        http, backend, [value], {}, key, listed=False, output_type=_Output, keys=body.sent_keys()
    )
    answer = await backend.predict(request)
    [output] = outputs(answer, _Output)

    timing = timing_of(answer, http.started)
    results = []
    for decision in decisions:
        option_ids = {str(option.id): option.id for option in decision.options}
        given = output.answers.get(str(decision.id))
        if given is None or given.choice not in option_ids:
            raise ModelbayError("model_error", f"the model chose no option for {str(decision.id)[:200]!r}")
        results.append(
            Chosen(
                id=decision.id,
                choice=option_ids[given.choice],
                probabilities=given.probabilities,
                confidence=given.confidence,
                prompt_sha256=output.prompt_sha256,
                timing=timing,
                model_version=answer.version.manifest.ref,
            )
        )
    return results


def _refuse_repeats(ids: Sequence[str | int], kind: str, key: str) -> None:
    if len({*map(str, ids)}) < len(ids):
        raise ModelbayError("invalid_input", f"{key}: two {kind} have the same id; give each its own", key)
