"""An apply from end to end: read everything, show every plan, and only then change one server at a time."""

import signal
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

import typer

from serving.cli import offline, output
from serving.cli.apply import report
from serving.cli.apply.plan import disagreements
from serving.cli.apply.server import Server
from serving.cli.apply.sources import inspect_sources
from serving.cli.apply.tokens import default_url, token_for
from serving.errors import ModelbayError
from settings.apply_file import ServerAddress, WantedBackend, read_apply_file
from settings.checking import SettingsError


def apply_file(
    file: Path,
    *,
    urls: Sequence[str],
    token: str | None,
    ca_file: Path | None,
    dry_run: bool,
    prune: bool,
    reason: str | None,
    as_json: bool,
) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # A cancelled CI job gets the report too.
    say = output.note if as_json else output.say
    with ExitStack() as stack:
        try:
            wanted, addresses = _read_file(file, urls)
            servers = []
            for address in addresses:
                own_token = token_for(address, token, is_on_command_line=bool(urls))
                servers.append(stack.enter_context(closing(Server(address.url, own_token, ca_file, reason))))
            problems = _make_plans(servers, wanted, prune=prune)
        except ModelbayError as refusal:
            return _conclude([], "refused", refusal, as_json=as_json)
        except KeyboardInterrupt:
            interruption = ModelbayError("interrupted", "interrupted; nothing was changed")
            return _conclude([], "interrupted", interruption, as_json=as_json)
        for server in servers:
            for line in report.difference(server):
                say(line)

        error = None
        if problems:
            outcome = "refused"
            error = ModelbayError("invalid_input", f"nothing was changed. {problems[0]}")
        elif not any(server.plan.steps for server in servers):
            outcome = "unchanged"
        elif dry_run:
            outcome = "planned"
        else:
            outcome, error = _run_plans(servers, say)
        return _conclude(servers, outcome, error, as_json=as_json)


def _read_file(file: Path, urls: Sequence[str]) -> tuple[Sequence[WantedBackend], list[ServerAddress]]:
    with offline.plain_errors():
        content, ignored = read_apply_file(file)
        if ignored:
            output.note(f"note: these are a server's own settings, and are not applied: {', '.join(ignored)}")
        return content.backends, _addresses(urls, content.servers)


def _addresses(urls: Sequence[str], listed: Sequence[ServerAddress]) -> list[ServerAddress]:
    """--url goes before the file's list, but keeps the token's variable that the list has for it."""
    if not urls and listed:
        return list(listed)
    try:
        given = {address.url: address for address in map(ServerAddress.parse, urls or [default_url()])}
    except SettingsError as error:
        raise SettingsError(f"--{error}") from None
    by_url = {address.url: address for address in listed}
    return [by_url.get(url, address) for url, address in given.items()]


def _make_plans(servers: Sequence[Server], wanted: Sequence[WantedBackend], *, prune: bool) -> list[str]:
    """Give each server its plan. Return the problems of them all."""
    for server in servers:
        server.read()
    states = {server: server.state for server in servers if server.state}
    if states:
        stored = [{version["digest"] for version in state.versions} for state in states.values()]
        sources = inspect_sources(wanted, set.intersection(*stored))
        for server in states:
            server.make_plan(wanted, sources, prune=prune)
    servers[-1].plan.problems += disagreements({server.url: server.plan.targets for server in servers})
    return [f"{server.url}: {problem}" for server in servers for problem in server.plan.problems]


def _run_plans(servers: Sequence[Server], say: Callable[[str], None]) -> tuple[str, ModelbayError | None]:
    say("")
    try:
        for server in servers:
            server.run(lambda at, step: say(f"{at.url}: {report.describe_step(at, step)}"))
    except ModelbayError as error:
        return "failed", error
    except KeyboardInterrupt:
        message = "interrupted. A step that a server has begun goes on there; apply again to do the rest"
        return "interrupted", ModelbayError("interrupted", message)
    return "applied", None


def _conclude(servers: Sequence[Server], outcome: str, error: ModelbayError | None, *, as_json: bool) -> None:
    has_run = bool(servers) and outcome in ("applied", "failed", "interrupted")
    summaries = [report.summary(server, has_run=has_run) for server in servers]
    if as_json:
        described = error and {"code": error.code, "message": error.message}
        output.as_json({"outcome": outcome, "error": described, "servers": summaries})
    elif has_run:
        output.say("")
        report.print_standing(summaries)
    elif outcome == "planned":
        output.say("This was a dry run, so nothing was changed.")
    if error:
        output.error(error.message)
        raise typer.Exit(130 if outcome == "interrupted" else 1)
