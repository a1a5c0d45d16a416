"""An answer as predict and jobs give it."""

import time
from collections.abc import Callable
from typing import Any

from msgspec import UNSET, Raw, Struct, UnsetType

from serving import schemas
from serving.pool.request import Answer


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
    model: schemas.Identity
    timing: Timing
    usage: dict[str, int] | UnsetType = UNSET


def timing_of(answer: Answer, started: float) -> Timing:
    preprocess = postprocess = 0.0
    batch_size = 1
    for outcome in answer.outcomes:
        preprocess += outcome.preprocess
        postprocess += outcome.postprocess
        if outcome.batch_size > batch_size:
            batch_size = outcome.batch_size
    return Timing(  # Whole microseconds; round() takes far longer.
        answer.queued // 1e-6 / 1000,
        preprocess // 1e-6 / 1000,
        answer.inference // 1e-6 / 1000,
        postprocess // 1e-6 / 1000,
        (time.monotonic() - started) // 1e-6 / 1000,
        batch_size,
        answer.loading // 1e-6 / 1000 if answer.loading else UNSET,
    )


def prediction_of(
    answer: Answer, listed: bool, started: float, raw: Callable[[bytes], Raw] = Raw
) -> Prediction:
    """`raw` puts an output, which is JSON already, into the result."""
    model, timing = schemas.Identity.of(answer.version), timing_of(answer, started)
    if listed:
        outputs = [raw(outcome.output) for outcome in answer.outcomes]
        return Prediction(outputs=outputs, model=model, timing=timing, usage=dict(answer.usage) or UNSET)
    [outcome] = answer.outcomes
    return Prediction(output=raw(outcome.output), model=model, timing=timing, usage=outcome.usage or UNSET)
