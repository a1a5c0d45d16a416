"""Take a request to the pool that should answer it. In a trial, the old version makes up for the new."""

import asyncio
import copy
import time

from msgspec.structs import replace

from serving.concurrency import spawn
from serving.errors import ModelbayError
from serving.lifecycle.controller import Controller
from serving.pool.pool import Pool
from serving.pool.request import Answer, Overloaded, Request, Result
from serving.pool.submit import submit
from serving.rollout.agreement import fault_of
from serving.rollout.trial import Trial


async def route(controller: Controller, request: Request) -> Answer:
    """Get a request answered, by as many pools as it takes. Raises ModelbayError if it fails."""
    result: Result = None
    while result is None:  # The pool was retired first, so ask its successor.
        pool = controller.pool_for_request()
        if trial := controller.trial:
            pool, result = await _route_in_trial(controller, trial, trial.route(request), request)
        else:
            result = await submit(pool, request)
            if trial := controller.trial:  # It began while the request waited.
                pool, result = await _review(controller, trial, pool, request, result)
    if isinstance(result, ModelbayError):
        raise copy.copy(result)  # A new one, or it and this frame would hold each other.

    _record_answer(controller, trial, pool, request, result)
    return result


def _record_answer(
    controller: Controller, trial: Trial | None, pool: Pool, request: Request, answer: Answer
) -> None:
    if pool is controller.active or (trial and pool is trial.old):
        controller.safeguards.sample.add(request, answer, pool)
    if trial:
        trial.compare(pool, request, answer)


async def route_batch(controller: Controller, request: Request) -> Answer:
    """The active version answers. A batch is not live traffic, so neither a trial nor the sample sees it."""
    result: Result = None
    while result is None:
        result = await submit(controller.pool_for_request(), request)
    if isinstance(result, ModelbayError):
        raise copy.copy(result)
    return result


async def route_to_version(controller: Controller, version: str, request: Request) -> Answer:
    """Only the active version can be asked for by name. No other answers in its place."""
    result: Result = None
    while result is None:
        pool = controller.pool_for_request()
        check_version(pool, version)
        if trial := controller.trial:
            _, result = await _route_in_trial(controller, trial, pool, request, is_named=True)
        else:
            result = await submit(pool, request)
    if isinstance(result, ModelbayError):
        raise copy.copy(result)
    _record_answer(controller, trial, pool, request, result)
    return result


def check_version(pool: Pool, version: str) -> None:
    label = pool.revision.model.partition(":")[2]
    if version == label or (pool.version and version == pool.version.manifest.defaults.version_alias):
        return
    message = (
        f'"{pool.backend_id}" serves the version {label}, not {version[:200]!r}; ask for that, or for none'
    )
    raise ModelbayError("model_not_found", message)


async def _route_in_trial(
    controller: Controller, trial: Trial, pool: Pool, request: Request, *, is_named: bool = False
) -> tuple[Pool, Result]:
    trial.open_request(request)
    try:
        result = await submit(pool, request)
        if not is_named:
            return await _review(controller, trial, pool, request, result)
        if result is not None:
            _review_named(controller, trial, pool, request, result)
        return pool, result
    except asyncio.CancelledError:
        if pool is trial.new and trial.wants_probe(request):
            probe = request.copy("client")
            trial.open_probe(probe, since=request.arrived)
            spawn(_run_probe(controller, trial, probe))
        raise
    finally:
        trial.close_request(request)


def _review_named(
    controller: Controller, trial: Trial, pool: Pool, request: Request, result: Answer | ModelbayError
) -> None:
    """Count a result that its client gets as it is. The old version judges a failure in the background."""
    trial.count(pool, result)
    if pool is not trial.new:
        return
    if isinstance(result, Answer) and not result.non_finite:
        trial.record_new_result(fault=None)
    elif isinstance(result, Overloaded) or not trial.may_run_twice():
        if isinstance(result, ModelbayError) and result.code not in ("invalid_input", "too_large"):
            trial.record_failure(request, result, fault_of(result, None))
    elif trial.has_room_for_probe(request):
        probe = request.copy("client")
        trial.open_probe(probe, since=request.arrived)
        judging = spawn(_fall_back(controller, trial, probe, result))
        judging.add_done_callback(lambda _: trial.close_request(probe))


async def _run_probe(controller: Controller, trial: Trial, probe: Request) -> None:
    """Finish judging a request whose client has left. Or a version that hangs would never be seen to fail."""
    try:
        await _review(controller, trial, trial.new, probe, await submit(trial.new, probe))
    finally:
        trial.close_request(probe)


async def _review(
    controller: Controller, trial: Trial, pool: Pool, request: Request, result: Result
) -> tuple[Pool, Result]:
    """Count a result for the trial. Returns the result that the client gets, and the pool that it is from."""
    if result is None:
        return pool, None
    trial.count(pool, result)
    if pool is not trial.new:
        return pool, result
    if isinstance(result, Answer) and not result.non_finite:
        trial.record_new_result(fault=None)
        return pool, result
    if request.streaming:  # It cannot start again.
        trial.record_new_result(fault_of(result, None) or "it gave NaN or an infinity")
        return pool, result
    pool.meter.fell_back("ok" if isinstance(result, Answer) else result.code)
    return await _fall_back(controller, trial, request, result)


async def _fall_back(
    controller: Controller, trial: Trial, request: Request, failure: Answer | ModelbayError
) -> tuple[Pool, Result]:
    """Ask the old version what the new one has failed. That is a fault only if the old one does better."""
    second_try = replace(request, arrived=time.monotonic())
    old = trial.old
    result = await submit(old, second_try)
    while result is None:  # The old version has other workers by now, or is gone.
        old = controller.trial.old if controller.trial else controller.pool_for_request()
        if old is trial.new:
            return trial.new, failure
        result = await submit(old, second_try)
    trial.count(old, result)

    if isinstance(result, Answer):
        fault = fault_of(failure, result)
        if fault or second_try.streaming:
            trial.record_failure(request, failure, fault)
            return old, result
    elif request.purpose == "job" and result.code == "not_ready":
        return old, result  # The job stays queued, and the old version gets its turn later.
    elif isinstance(failure, ModelbayError) and result.code == "invalid_input":
        return old, result  # That the input is at fault tells the caller more than a crash does.
    return trial.new, failure
