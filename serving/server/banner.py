"""Tell whoever started the server how to try it."""

import json
import logging
import shlex

from serving import schemas
from serving.examples import file_for, input_for
from serving.load_warnings import load_warnings
from serving.service import Service
from settings.server import ServerSettings

_MOST_VALUES = 64

log = logging.getLogger("modelbay")


def url(settings: ServerSettings) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
    scheme = "https" if settings.tls_certificate else "http"
    return f"{scheme}://{f'[{host}]' if ':' in host else host}:{settings.port}{settings.path_prefix}"


def greet(service: Service) -> None:
    for backend in service.statuses():
        for warning in load_warnings(backend.facts):
            log.warning("%s", warning, extra={"backend": backend.id})
    failed = [each.id for each in service.statuses() if each.state == "Error"]
    log.info("ready%s", f", but in Error: {', '.join(failed)}" if failed else "")
    if service.settings.log_format == "json":
        return
    print(f"\nConsole: {url(service.settings)}/", flush=True)
    lines = [_curl_line(service, backend) for backend in service.statuses() if backend.ready]
    if lines:
        print("\nTry it:", *(f"  {line}" for line in lines), "", sep="\n", flush=True)
    elif not service.backends:
        print("\nNo model is served yet. Start one:\n  modelbay start ID SOURCE\n", flush=True)


def _curl_line(service: Service, backend: schemas.Backend) -> str:
    token = ' -H "Authorization: Bearer $MODELBAY_TOKEN"' if service.settings.token else ""
    target = f"curl {shlex.quote(f'{url(service.settings)}/api/v1/backends/{backend.id}/predict')}{token}"
    examples = service.registry.resolve(service.backend(backend.id).active.model).manifest.declared.examples
    short = [each["input"] for each in examples if "input" in each and len(json.dumps(each["input"])) < 400]
    file = file_for(backend) or ("FILE" if examples and "file" in examples[0] else None)
    if file and not short:
        return f"{target} -F file=@{file}"
    sample = short[0] if short else input_for(backend, _MOST_VALUES)
    return f"{target} -d {shlex.quote(json.dumps({'input': sample}))}"
