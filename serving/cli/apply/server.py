"""One server's part in an apply: read its state, and run its plan."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from serving.access.callers import Caller
from serving.cli import output, reports
from serving.cli.apply.plan import Plan, ServerState, Step, given_settings, obstacle, plan_server
from serving.cli.apply.targets import Source, Target
from serving.client.client import Client
from serving.errors import ModelbayError
from serving.revisions import same_settings
from settings.apply_file import WantedBackend

Json = dict[str, Any]

_READ_TIMEOUT = 30.0
_CHANGED = "it has changed since the difference was shown; apply again"


class Server:
    """It holds the state that was read, the plan made from that, and how far the plan has got.

    The command owns it, on the main thread.
    """

    def __init__(self, url: str, token: str | None, ca_file: Path | None, reason: str | None) -> None:
        self.url = url
        self.state: ServerState | None = None
        """None if it could not be read."""
        self.plan = Plan()
        self.outcomes: list[str] = []
        """Of the steps that were begun: done, failed or interrupted."""
        self._client = Client(url, token, ca_file=ca_file)
        self._reader = Client(url, token, ca_file=ca_file, timeout=_READ_TIMEOUT)
        self._reason = reason
        self._imported: dict[Target, str] = {}
        self._expected: dict[str, Json] = {}
        """Each backend's status, as it was read or as our last step left it."""

    def close(self) -> None:
        self._client.close()
        self._reader.close()

    def read(self) -> None:
        """Fill in `state`, or else note the problem in the plan."""
        try:
            health = self._reader.health()
            if not health["ready"]:
                raise ModelbayError("not_ready", f"the server is {health['status']}; apply once it is ready")
            self.state = ServerState(self.statuses(), self._reader.models(), self._caller())
        except ModelbayError as error:
            self.plan.problems.append(error.message)
        except (KeyError, TypeError):
            self.plan.problems.append("its answer is not a modelbay server's; check the address")

    def make_plan(
        self, wanted: Sequence[WantedBackend], sources: Mapping[str, Source], *, prune: bool
    ) -> None:
        assert self.state
        self.plan = plan_server(wanted, sources, self.state, prune=prune)
        self._expected = dict(self.state.backends)
        if self.state.caller:
            return
        if self._reason and self.plan.steps:
            self.plan.problems.append(
                "this server is too old to take --reason; upgrade it, or leave that out"
            )
        if any(step.action == "policy" for step in self.plan.steps):
            self.plan.problems.append(
                "this server is too old to have a `policy`; upgrade it, or leave that out"
            )

    def statuses(self) -> dict[str, Json]:
        return {status["id"]: status for status in self._reader.backends()}

    def run(self, announce: Callable[["Server", Step], None]) -> None:
        """Take the steps in order, and then check that the server matches. The first failure ends it."""
        for step in self.plan.steps:
            announce(self, step)
            self.outcomes.append("interrupted")
            try:
                if step.action not in ("import", "start", "wait"):
                    self._refuse_if_changed(step)
                self._take(step)
            except ModelbayError as error:
                self.outcomes[-1] = "failed"
                raise ModelbayError(
                    error.code, f"{self.url}: {step.action} {step.backend}: {error}"
                ) from None
            self.outcomes[-1] = "done"
        self._check_outcome()

    def _caller(self) -> Caller | None:
        try:
            found = self._reader.caller()
        except ModelbayError as error:
            if error.code == "not_found":  # An older server.
                return None
            raise
        return Caller(found["name"], found["role"], found["backends"])

    def _refuse_if_changed(self, step: Step) -> None:
        """A probation may have put hours between the plan and this step."""
        now = self._reader.backend(step.backend)
        if not _same_configuration(now, self._expected[step.backend]):
            raise ModelbayError("version_conflict", _CHANGED)
        if step.action not in ("policy", "stop") and (cause := obstacle(now)):
            raise ModelbayError("version_conflict", cause)

    def _check_outcome(self) -> None:
        """Also for the backends that needed no step. The next server must not follow one that is amiss."""
        statuses = self.statuses()
        for id in self.plan.targets:
            now = statuses.get(id)
            if not now or not _same_configuration(now, self._expected[id]):
                raise ModelbayError("version_conflict", f"{self.url}: {id}: {_CHANGED}")
            if now["state"] == "Error":
                raise ModelbayError("not_ready", f"{self.url}: {id}: it is in Error: {now['last_error']}")

    def _take(self, step: Step) -> None:
        client, id, reason, expected = self._client, step.backend, self._reason, self._expected
        match step:
            case Step(action="import", target=Target() as target):
                self._import(target)
            case Step(action="start", target=Target() as target):
                expected[id] = client.start(
                    id, self._ref(target), digest=target.digest, reason=reason, **step.changes
                )
            case Step(action="switch", target=Target() as target):
                expected[id] = self._switch(step, target)
                self._await_probation(expected[id], self._ref(target))
            case Step(action="change"):
                expected[id] = client.set(id, strategy=step.strategy, reason=reason, **step.changes)
                if "options" in step.changes:
                    self._await_probation(expected[id], output.ref(expected[id]["model"]))
            case Step(action="wait", target=Target() as target):
                client.await_verdict(id, self._ref(target))
            case Step(action="restart"):
                client.restart(id, reason=reason)
            case Step(action="policy"):
                expected[id] = expected[id] | {"policy": client.set_policy(id, reason=reason, **step.changes)}
            case Step(action="stop"):
                client.stop(id, reason=reason)

    def _import(self, target: Target) -> None:
        assert target.source
        source = target.source
        with output.bar(f"Importing {source.shown}", in_bytes=True) as update:
            version = self._client.import_model(
                source.location, name=source.name, progress=update, reason=self._reason
            )
        output.warn(version.get("warnings", ()))
        if version["digest"] != target.digest:
            message = (
                f"{source.shown} was stored as {output.ref(version)} with the digest {version['digest']}, "
                f"not {target.digest}. It has changed meanwhile, or the server's plugins differ from ours"
            )
            raise ModelbayError("digest_mismatch", message)
        self._imported[target] = output.ref(version)

    def _switch(self, step: Step, target: Target) -> Json:
        try:
            status = self._client.switch(
                step.backend,
                self._ref(target),
                strategy=step.strategy or "overlap",
                digest=target.digest,
                reason=self._reason,
                **step.changes,
            )
        except ModelbayError as error:
            if error.code in ("replay_refused", "evaluation_refused"):
                with suppress(ModelbayError):
                    reports.print_brief(self._reader.backend(step.backend)["rollout"])
            raise
        reports.print_brief(status["rollout"] | {"trial": None})
        return status

    def _await_probation(self, status: Json, model: str) -> None:
        """Ask even if the probation is over: it may have ended in a rollback before the server replied."""
        seconds = status.get("policy", {}).get("probation", 0)  # An older server has no policies.
        if status["rollout"]["status"] == "probation":
            output.note(f"Waiting for the probation of {model}, {seconds:g} s")
        elif not seconds:
            return
        self._client.await_verdict(status["id"], model)

    def _ref(self, target: Target) -> str:
        return target.ref or self._imported[target]


def _same_configuration(first: Json, second: Json) -> bool:
    """Whether two statuses agree in all that the file can say of a backend."""
    return (
        output.ref(first["model"]) == output.ref(second["model"])
        and same_settings(given_settings(first), given_settings(second))
        and first.get("policy") == second.get("policy")
    )
