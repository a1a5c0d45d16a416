"""TorchServe's /ping and /predictions, so that its clients change only the port."""

from msgspec import Struct

from backends.messages import Outcome, ReplyHead
from serving.api import bodies
from serving.api.file_schemas import FILE
from serving.api.predict import new_request
from serving.api.request import HttpRequest
from serving.api.response import Response
from serving.api.routing import Route, Routes
from serving.api.torchserve import items, replies
from serving.concurrency import compute
from serving.lifecycle.backend import Backend
from serving.pool.request import Piece
from serving.service import Service

routes = Routes()

_PATHS = {
    "": "/predictions/<id>",
    "_of_version": "/predictions/<id>/<version>",
    "_with_path": "/predictions/<id>/<version>/<path:url_path>",
}


class Pinged(Struct):
    status: str


@routes("GET", "/ping", access="open", described={"gives": {"application/json": Pinged}})
async def ping(service: Service, http: HttpRequest) -> Response:
    """200 if the server has started and no backend has a problem; else 500, as in TorchServe."""
    if service.ready and not any(backend.problem() for backend in service.backends.values()):
        return replies.json_response(Pinged("Healthy"), 200)
    return replies.json_response(Pinged("Unhealthy"), 500)


async def predictions(
    service: Service, http: HttpRequest, id: str, version: str | None = None, url_path: str = ""
) -> Response | None:
    """Run the model on a body or a form, and answer with its bare output, as TorchServe does."""
    backend = service.find_backend(id, http.caller, version)
    body = await bodies.read_body(http, backend.id)
    item = await compute(len(body), items.item_of, body, http.headers, url_path, http.settings.max_json_depth)
    request = new_request(http, backend, [item], {}, False, "input")
    request.budget.charge(max(0, request.size - len(body)))  # Text is held as JSON, and as it came.
    del body
    stream = _Stream(http)
    if _runs_an_archive(service, backend):
        request.on_pieces = stream.send
    [outcome] = (await backend.predict(request, version)).outcomes

    if http.has_responded:
        await stream.finish(outcome)
        return None
    if outcome.is_raw:
        return replies.raw_response(outcome)
    return await compute(len(outcome.output), replies.rendered_response, bytes(outcome.output))


routes += [
    Route(
        method,
        path,
        predictions,
        access="predict",
        operation_id=f"{method.lower()}_predictions{suffix}",
        described={"takes": {"*/*": FILE}, "gives": {"application/json": {}, "*/*": FILE}},
    )
    for suffix, path in _PATHS.items()
    for method in ("POST", "PUT")
]


def _runs_an_archive(service: Service, backend: Backend) -> bool:
    """Only then are pieces asked for: a request that has had one cannot run again."""
    version = service.registry.get(backend.revision.model)
    return version is not None and version.manifest.declared.impl == "torchserve"


class _Stream:
    """Sends a handler's pieces as HTTP chunks. It belongs to one request's task."""

    def __init__(self, http: HttpRequest) -> None:
        self._http = http
        self._sent_bytes = 0

    async def send(self, pieces: list[Piece]) -> None:
        for piece in pieces:
            head = piece.outcome.head or ReplyHead()
            # In a switch, another runtime may get the request. Its answer is sent whole.
            if not piece.outcome.is_raw or head.status in replies.WITHOUT_BODY:
                continue
            if not self._http.has_responded:
                await self._http.start_response(
                    head.status, [*replies.headers_of(head), (b"x-accel-buffering", b"no")]
                )
            self._sent_bytes += len(piece.outcome.output)
            await self._http.write(bytes(piece.outcome.output))

    async def finish(self, outcome: Outcome) -> None:
        """The final output is the whole answer, with the pieces at its start."""
        await self._http.write(bytes(outcome.output)[self._sent_bytes :])
        await self._http.end_response()
