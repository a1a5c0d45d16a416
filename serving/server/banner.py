"""Tell whoever started the server how to try it."""

import json
import logging
import shlex
import threading
from contextlib import suppress

from serving import logs, schemas
from serving.access.callers import SERVER
from serving.examples import file_for, input_for
from serving.load_warnings import load_warnings
from serving.service import Service
from settings.server import ServerSettings

_MAX_VALUES = 64

log = logging.getLogger("modelbay")


def reachable_host(settings: ServerSettings) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
    return f"[{host}]" if ":" in host else host


def url(settings: ServerSettings) -> str:
    scheme = "https" if settings.tls_certificate else "http"
    return f"{scheme}://{reachable_host(settings)}:{settings.port}{settings.path_prefix}"


def show(service: Service) -> None:
    """Log that the server is ready, and print a request to try."""
    backends = service.statuses(SERVER)
    for backend in backends:
        for warning in load_warnings(backend.facts):
            log.warning("%s", warning, extra={"backend": backend.id})
    failed = [backend.id for backend in backends if backend.state == "Error"]
    log.info("ready%s", f", but in Error: {', '.join(failed)}" if failed else "")
    if service.settings.log_format == "json":
        return

    text = f"\nConsole: {url(service.settings)}/\n"
    if lines := [f"  {_curl_line(service, backend)}\n" for backend in backends if backend.ready]:
        text += f"\nTry it:\n{''.join(lines)}\n"
    elif not backends:
        text += "\nNo model is served yet. Start one:\n  modelbay start ID SOURCE\n\n"
    threading.Thread(target=_print, args=(text,), name="banner", daemon=True).start()


def _print(text: str) -> None:
    """Blocks if nobody reads the output."""
    logs.flush()
    with suppress(OSError):
        print(text, end="", flush=True)


def _curl_line(service: Service, backend: schemas.Backend) -> str:
    token = ' -H "Authorization: Bearer $MODELBAY_TOKEN"' if service.keys.are_required else ""
    target = f"curl {shlex.quote(f'{url(service.settings)}/api/v1/backends/{backend.id}/predict')}{token}"
    examples = service.registry.resolve(
        service.backends[backend.id].revision.model
    ).manifest.declared.examples
    short = [
        example["input"]
        for example in examples
        if "input" in example and len(json.dumps(example["input"])) < 400
    ]
    file = file_for(backend) or ("FILE" if examples and "file" in examples[0] else None)
    if file and not short:
        return f"{target} -F file=@{file}"
    sample = short[0] if short else input_for(backend, _MAX_VALUES)
    return f"{target} -d {shlex.quote(json.dumps({'input': sample}))}"
