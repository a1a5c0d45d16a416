"""What a backend does of its own accord: retry, sleep, wake, and act on a trial's verdict."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from serving import revisions
from serving.lifecycle.states import State
from serving.rollout.verdicts import Verdict

if TYPE_CHECKING:
    from serving.lifecycle.controller import Machine

_FIRST_RETRY, _LONGEST_RETRY = 10.0, 300.0


class Upkeep:
    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._timer: threading.Timer | None = None
        self._retry_after = _FIRST_RETRY

    def pause(self) -> None:
        if self._timer:
            self._timer.cancel()

    def check(self) -> None:
        """Call after any change. While an operation runs, its end does the checking."""
        machine = self._machine
        with machine.lock:
            if machine.operation or machine.stopping:
                return
            if verdict := self._verdict():
                assert machine.plan
                goes_back = verdict.action == "rollback"
                history = (
                    revisions.without_trial(machine.history, machine.plan) if goes_back else machine.history
                )
                machine.conclude(verdict.action, history, verdict.reason)
            elif machine.state is State.CLEANED and machine.pool.asleep and machine.pool.wanted:
                machine.begin("wake", machine.history, machine.plan)
            elif machine.state is State.ERROR and machine.history[-1].ran:
                self._after(self._retry_after, self._retry)
            elif machine.state is State.RUNNING:
                self._check_running()

    def _verdict(self) -> Verdict | None:
        machine = self._machine
        plan, trial = machine.plan, machine.trial
        if plan and plan.mode == "probation" and machine.state is State.ERROR:
            return Verdict("rollback", str(machine.last_error))
        return trial.verdict() if trial else None

    def _check_running(self) -> None:
        machine, self._retry_after = self._machine, _FIRST_RETRY
        pool, trial, patience = machine.pool, machine.trial, machine.pool.settings.idle_timeout
        if not pool.serving:
            machine.do("collapse", lambda: machine.fail(pool.fault))
        elif machine.plan and not (trial and trial.other.serving):
            machine.resume_trial()
        elif trial:  # It stays awake.
            if trial.seconds_left is not None:
                self._after(trial.seconds_left or 0.1, self.check)  # At 0, it waits for requests to end.
        elif patience and (left := patience - pool.queue.idle_seconds) > 0:
            self._after(left, self.check)
        elif patience:
            machine.do("sleep", lambda: machine.sleep(f"idle for {patience:g} s"))

    def _retry(self) -> None:
        """A revision that has run before is tried again, at growing intervals."""
        machine = self._machine
        with machine.lock:
            if machine.state is State.ERROR and not (machine.operation or machine.stopping):
                self._retry_after = min(2 * self._retry_after, _LONGEST_RETRY)
                machine.begin("retry", machine.history, machine.plan)

    def _after(self, seconds: float, action: Callable[[], None]) -> None:
        self.pause()
        self._timer = threading.Timer(max(seconds, 0.01), action)
        self._timer.daemon = True
        self._timer.start()
