"""An answer as predict and jobs give it."""

import time
from typing import Any

from msgspec import UNSET, Raw, Struct, UnsetType

from serving import views
from serving.tickets import Answer


class Timing(Struct, omit_defaults=True):
    queue_ms: float
    preprocess_ms: float
    inference_ms: float
    postprocess_ms: float
    server_ms: float
    batch_size: int
    load_ms: float | UnsetType = UNSET


class Prediction(Struct, kw_only=True):
    """Has `output` for an `input`, and `outputs` for `inputs`."""

    output: Any = UNSET
    outputs: list[Any] | UnsetType = UNSET
    model: views.Identity
    timing: Timing
    usage: dict[str, int] | UnsetType = UNSET


def timing_of(answer: Answer, started: float) -> Timing:
    outcomes = answer.outcomes
    return Timing(
        queue_ms=_ms(answer.queued),
        preprocess_ms=_ms(sum(each.preprocess for each in outcomes)),
        inference_ms=_ms(answer.inference),
        postprocess_ms=_ms(sum(each.postprocess for each in outcomes)),
        server_ms=_ms(time.monotonic() - started),
        batch_size=max(each.batch_size for each in outcomes),
        load_ms=_ms(answer.loading) if answer.loading else UNSET,
    )


def prediction_of(answer: Answer, listed: bool, started: float) -> Prediction:
    outputs = [Raw(each.output) for each in answer.outcomes]
    return Prediction(
        output=UNSET if listed else outputs[0],
        outputs=outputs if listed else UNSET,
        model=views.Identity.of(answer.version),
        timing=timing_of(answer, started),
        usage=dict(answer.usage) or UNSET,
    )


def _ms(seconds: float) -> float:
    return round(1000 * seconds, 3)
