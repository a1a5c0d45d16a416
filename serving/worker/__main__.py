"""An inference subprocess: load one model, then answer batches until the channel closes."""

import faulthandler
import fcntl
import importlib
import os
import resource
import signal
import socket
import sys
import threading
import traceback
from contextlib import suppress
from pathlib import Path

import msgspec

from backends.environments import checking
from backends.errors import BundleError
from backends.execution import factory
from backends.execution.examples import run_examples
from backends.execution.failures import explain, is_out_of_memory
from backends.execution.memory import DeviceLost
from backends.execution.pipeline import Pipeline
from backends.execution.stepper import Stepper
from backends.messages import Assignment, Distro
from backends.plugins.catalog import Catalog
from backends.plugins.context import apply_distro
from backends.plugins.runner import StreamingRunner
from serving.memory_tuning import collecting_seldom, return_freed_memory, reuse_large_buffers
from serving.worker.protocol import HELLO, Channel, Hello, Outcomes, Report

_IDLE_AFTER = 1.0
_MEMORY_ADVICE = " (raise memory_limit, use fewer workers, or switch with the replace strategy)"

_HUB_ERRORS = ("LocalEntryNotFoundError", "OfflineModeIsEnabled")
_HUB_ADVICE = " (workers cannot reach the Hub without the backend setting `hub_access`: --hub-access)"


def main(channel_fd: int, lifeline_fd: int, shared_fd: int | None, scratch: Path) -> None:
    _die_with_server(lifeline_fd)
    for number in (signal.SIGINT, signal.SIGTERM):
        # A service manager signals every process at once, but the server wants to drain first. Not SIG_IGN,
        # which the model's own child processes would inherit.
        signal.signal(number, lambda *_: None)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    # A handler may import OpenVINO, which sends a usage event unless this package cannot be imported.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)
    os.set_inheritable(channel_fd, False)
    channel = Channel(socket.socket(fileno=channel_fd), shared_fd and os.dup(shared_fd))
    with suppress(EOFError):
        channel.receive(Hello)
        channel.send(HELLO)
        assignment = channel.receive(Assignment)
        if assignment.environment:
            descriptors = [channel_fd, lifeline_fd, *([shared_fd] if shared_fd else [])]
            _enter_environment(channel, assignment, scratch, descriptors)
            return
        if shared_fd:
            os.close(shared_fd)
        if pipeline := _load(channel, assignment, scratch):
            try:
                _serve(channel, pipeline)
            except DeviceLost as error:
                print(f"The device can no longer be used: {error}", file=sys.stderr)
                os._exit(os.EX_SOFTWARE)  # Cleaning up would call into it.
            except EOFError:
                pipeline.runner.on_worker_exit()


def _enter_environment(
    channel: Channel, assignment: Assignment, scratch: Path, descriptors: list[int]
) -> None:
    """Start again in the bundle's environment. This returns only if it has reported why it cannot."""
    from serving.worker import own_environment

    try:
        folder, lock = own_environment.provide_for(assignment, scratch)
    except Exception as error:
        _report_failure(channel, error)
        return
    channel.send(Report("Loading", restarts_in=lock))
    own_environment.restart_in(folder, scratch, descriptors)


@collecting_seldom()
def _load(channel: Channel, assignment: Assignment, scratch: Path) -> Pipeline | None:
    if assignment.sealed:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if assignment.hub_access:  # Before any import of the Hub's library, which reads this only once.
        os.environ.pop("HF_HUB_OFFLINE", None)
    mismatch = None
    try:
        catalog = Catalog()
        if not assignment.sealed:  # A warning is kept on disk, and would quote the bundle.
            runtime = catalog.runtime(assignment.impl)
            mismatch = checking.mismatch(Path(assignment.path), assignment.files, runtime)
        _load_public_names()
        pipeline = factory.build(
            assignment, catalog, scratch, lambda placed: channel.send(Report("Loading", placed=placed))
        )
        channel.send(Report("Preheating"))
        _use_distro(pipeline, assignment.examples_distro)
        run_examples(pipeline, msgspec.json.decode(assignment.examples), assignment.tolerance)
        _use_distro(pipeline, assignment.distro)
        pipeline.memory.record_baseline()
        report = Report("Running", description=factory.describe(pipeline, mismatch))
    except BaseException as error:
        _report_failure(channel, error, mismatch)
        return None
    channel.send(report)
    return pipeline


def _report_failure(channel: Channel, error: BaseException, mismatch: str | None = None) -> None:
    if isinstance(error, EOFError) and channel.has_message(timeout=0):
        return  # The server sends nothing during a load, so it has hung up: the load was called off.
    if not isinstance(error, BundleError):
        traceback.print_exception(error)
    reason = explain(error)
    if is_out_of_memory(error):
        reason += _MEMORY_ADVICE
    elif _was_kept_from_hub(error):
        reason += _HUB_ADVICE
    elif mismatch:
        reason += f" ({mismatch})"
    channel.send(Report("Error", reason))


def _was_kept_from_hub(error: BaseException) -> bool:
    """Whether the model's code failed to fetch from the Hub, because the worker is offline."""
    seen: list[BaseException] = []
    cause: BaseException | None = error
    while cause and cause not in seen:
        seen.append(cause)
        cause = cause.__cause__ or cause.__context__
    is_hub_error = any(type(cause).__name__ in _HUB_ERRORS for cause in seen)
    return is_hub_error and "HF_HUB_OFFLINE" in os.environ and not isinstance(error, BundleError)


def _serve(channel: Channel, pipeline: Pipeline) -> None:
    return_freed_memory()
    reuse_large_buffers()
    pipeline.send_progress_to(lambda call_id: channel.send(Outcomes([], progressed=call_id)))
    pipeline.send_pieces_to(lambda piece: channel.send(Outcomes([piece], progressed=piece.id)))
    stepper = Stepper(pipeline) if isinstance(pipeline.runner, StreamingRunner) else None
    while True:
        pipeline.memory.trim_between_batches()
        if stepper and stepper.is_busy and not channel.has_message(timeout=0):
            outcomes = stepper.step((), ())
            channel.send(Outcomes(outcomes, first_outputs=tuple(stepper.first_outputs)))
            continue

        if not channel.has_message(_IDLE_AFTER):
            pipeline.memory.trim_when_idle()
        batch = channel.receive_batch()
        if batch.distro is not None:
            _use_distro(pipeline, batch.distro)
        if stepper:
            outcomes = stepper.step(batch.calls, batch.cancelled)
            channel.send(Outcomes(outcomes, acknowledges=True, first_outputs=tuple(stepper.first_outputs)))
        else:
            for outcomes in pipeline.run(batch.calls):
                channel.send(Outcomes(outcomes))


def _use_distro(pipeline: Pipeline, distro: Distro) -> None:
    apply_distro(pipeline.context, distro.threshold, distro.mapping)


def _load_public_names() -> None:
    """Resolve them now: a bundle with its own `backends.py` takes that name over."""
    public = importlib.import_module("modelbay")
    for name in set(public.__all__) - {"Client"}:
        getattr(public, name)


def _die_with_server(lifeline: int) -> None:
    """The server holds the other end of this pipe and never writes, so any news means that it is gone."""
    os.set_inheritable(lifeline, False)
    if hasattr(fcntl, "F_SETSIG"):  # On Linux the kernel does the killing, even if the model holds the GIL.
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, name="lifeline", daemon=True).start()


if __name__ == "__main__":
    channel_fd, lifeline_fd, scratch, *shared_fd = sys.argv[1:]
    del sys.argv[1:]  # Research code often parses the command line when it is imported.
    main(int(channel_fd), int(lifeline_fd), int(shared_fd[0]) if shared_fd else None, Path(scratch))
