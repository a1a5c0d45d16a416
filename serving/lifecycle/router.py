"""Take a request to the pool that should answer it. In a trial, the old version makes up for the new."""

import time
from collections.abc import Generator
from contextlib import nullcontext

from msgspec.structs import replace

from serving.errors import ModelbayError
from serving.lifecycle.controller import Machine
from serving.pool import submit
from serving.pool.pool import Pool
from serving.pool.request import Answer, Piece, Request, Result
from serving.rollout.agreement import fault_of
from serving.rollout.replay_buffer import Recorded
from serving.rollout.trial import Trial

_UNWATCHED = nullcontext()


def events(machine: Machine, request: Request) -> Generator[Piece | Answer, None, None]:
    result: Result = None
    while result is None:
        # A trial is published before its pool and withdrawn after it, so one of the two looks finds it.
        trial, pool = machine.trial, machine.pool_for_request()
        if trial := trial or machine.trial:
            pool = trial.route(request)
        with trial.watching(request) if trial else _UNWATCHED:
            result = yield from _ask(pool, request)
            if result is not None and (trial := trial or machine.trial):
                trial.count(pool, result)
                if pool is trial.new:
                    pool, result = yield from _guard(machine, trial, request, result)
    if isinstance(result, ModelbayError):
        raise result
    if pool is machine.pool or (trial and pool is trial.old):
        machine.sample.add(
            Recorded(request, result, pool.settings.options), machine.pool.settings.sample_size
        )
    if trial:
        trial.copy(pool, request, result)
    yield result


def pinned(machine: Machine, version: str, request: Request) -> Generator[Piece | Answer, None, None]:
    """Only the active version can be asked for by name. No other answers in its place."""
    result: Result = None
    while result is None:
        pool = machine.pool_for_request()
        check_version(pool.backend, pool.revision.model, version)
        result = yield from _ask(pool, request)
    if isinstance(result, ModelbayError):
        raise result
    yield result


def check_version(backend: str, active: str, version: str) -> None:
    if version != (label := active.partition(":")[2]):
        message = f'"{backend}" serves the version {label}, not {version[:200]!r}; ask for that, or for none'
        raise ModelbayError("model_not_found", message)


def _ask(pool: Pool, request: Request) -> Generator[Piece, None, Result]:
    try:
        answer = yield from submit.answer(pool, request)
    except ModelbayError as error:
        pool.meter.failed(error.code)
        return error.with_traceback(None)  # Its frames would hold the request until a collection.
    if answer:
        pool.meter.answered(time.monotonic() - request.arrived, answer.queued, answer.inference)
    return answer


def _guard(
    machine: Machine, trial: Trial, request: Request, result: Answer | ModelbayError
) -> Generator[Piece, None, tuple[Pool, Answer | ModelbayError]]:
    """The pool whose result the client gets, and that result."""
    if isinstance(result, Answer) and not result.non_finite:
        trial.note(None)
        return trial.new, result
    if request.begun:  # A stream cannot start again.
        trial.note(fault_of(result, None) or "it gave NaN or an infinity")
        return trial.new, result
    second = replace(request, arrived=time.monotonic())
    old, rescue = trial.old, (yield from _ask(trial.old, second))
    while rescue is None:  # The old version has other workers by now, or is gone.
        if (old := current.old if (current := machine.trial) else machine.pool_for_request()) is trial.new:
            break
        rescue = yield from _ask(old, second)
    if rescue is not None:
        trial.count(old, rescue)
    if isinstance(rescue, Answer) and ((fault := fault_of(result, rescue)) or second.begun):
        trial.note(fault)
        return old, rescue
    if request.purpose == "job" and isinstance(rescue, ModelbayError) and rescue.code == "not_ready":
        return old, rescue  # The job stays queued, and the old version gets its turn later.
    # Where both refuse, the old version's word that the input is at fault is worth more than a crash.
    is_callers = (
        isinstance(result, ModelbayError) and isinstance(rescue, ModelbayError) and rescue.status == 400
    )
    return (old, rescue) if is_callers and rescue is not None else (trial.new, result)
