"""ModelStreamInfer: many requests on one call, and any number of responses to each."""

import asyncio
from typing import TYPE_CHECKING

from tritonclient.grpc import service_pb2

from serving.api import auth
from serving.api.grpc import tensor_messages
from serving.api.grpc.call import Call, Message
from serving.api.grpc.methods import log_failure, trace_task
from serving.api.request import HttpRequest
from serving.api.v2 import running
from serving.errors import ModelbayError
from serving.lifecycle.backend import Backend
from serving.service import Service

if TYPE_CHECKING:
    from serving.api.tracing import Tracer

_FINAL = "triton_final_response"
_MAX_UNANSWERED = 1024
_QUEUE_SIZE_DIVISOR = 16  # A request is held in two forms, along with its answer, and others need room too.


class InferenceStream:
    """One call, owned by its task on the event loop. Each request runs in a task of its own.

    A decoupled model's responses are sent as they come. Any other model's keep the order of its requests.
    """

    def __init__(self, service: Service, call: Call, tracer: "Tracer | None") -> None:
        self._service = service
        self._call = call
        self._tracer = tracer
        self._writing = asyncio.Lock()
        self._unanswered = 0
        self._unanswered_bytes = 0
        self._max_unanswered_bytes = service.settings.max_queue_size / _QUEUE_SIZE_DIVISOR
        self._answered = asyncio.Event()
        self._last_request: dict[str, asyncio.Task[None]] = {}
        """By the model's name."""

    async def serve(self) -> None:
        """Return once the client has sent its last request, and every one is answered."""
        unreadable = None
        async with asyncio.TaskGroup() as tasks:
            while not unreadable and await self._call.has_message():
                await self._wait_for_capacity()
                http = self._call.new_request()
                try:
                    request = await self._call.read(http, service_pb2.ModelInferRequest)
                except BaseException as cause:
                    http.release()
                    if not isinstance(cause, ModelbayError):
                        raise
                    unreadable = cause
                else:
                    self._start(http, request, tasks)
        if unreadable:  # Nothing says where the next message begins, or whose request this was.
            raise unreadable

    async def _wait_for_capacity(self) -> None:
        """A client that sends far ahead is held back by flow control, before the limits would refuse it."""
        while self._unanswered >= _MAX_UNANSWERED or self._unanswered_bytes >= self._max_unanswered_bytes:
            self._answered.clear()
            await self._answered.wait()

    def _start(self, http: HttpRequest, request: Message, tasks: asyncio.TaskGroup) -> None:
        model = request.model_name
        size = http.permit().size
        self._unanswered += 1
        self._unanswered_bytes += size
        task = tasks.create_task(self._answer(http, request, self._last_request.get(model)))
        self._last_request[model] = task

        def end(_: object) -> None:  # Not a `finally`: a task may be cancelled before its first step.
            http.release()
            self._unanswered -= 1
            self._unanswered_bytes -= size
            self._answered.set()
            if self._last_request.get(model) is task:
                del self._last_request[model]

        task.add_done_callback(end)

    async def _answer(self, http: HttpRequest, request: Message, earlier: asyncio.Task[None] | None) -> None:
        """`earlier` is the request before this one for the same model, if that is still unanswered."""
        if self._tracer is not None:
            trace_task(self._tracer, http)
        try:
            auth.check_caller(http, self._service.keys, "predict")  # Its key may have been revoked meanwhile.
            backend = self._service.find_backend(request.model_name, http.caller)
            if not backend.task:  # A lazy backend has to say whether it is decoupled.
                http.admit(backend.id)
                await backend.learn_task()
            if backend.is_decoupled:
                earlier = None
            last = await self._run(http, backend, request)
        except Exception as cause:
            last = _failure(request.id, log_failure(http, self._service, cause))
        if earlier:
            await asyncio.wait([earlier])
        if last is not None:
            await self._write(last)

    async def _run(self, http: HttpRequest, backend: Backend, request: Message) -> Message | None:
        """Send a decoupled model's responses. Gives the request's last reply, if one is left to send."""
        parsed = await tensor_messages.read(http, request)
        has_ended = False

        async def send(result: running.Result) -> None:
            nonlocal has_ended
            has_ended = result.parameters.get(_FINAL) is True
            await self._write(_reply(tensor_messages.write(request, result), is_final=has_ended))

        result = await running.run(http, backend, parsed, send)
        wants_empty_end = parsed.parameters.get("triton_enable_empty_final_response") is True
        if result.parts is None and (has_ended or not wants_empty_end):
            return None
        return _reply(tensor_messages.write(request, result), is_final=True)

    async def _write(self, reply: Message) -> None:
        async with self._writing:
            await self._call.write(reply)


def _reply(response: Message, *, is_final: bool) -> Message:
    response.parameters[_FINAL].bool_param = is_final
    return service_pb2.ModelStreamInferResponse(infer_response=response)


def _failure(id: str, error: ModelbayError) -> Message:
    reply = _reply(service_pb2.ModelInferResponse(id=id), is_final=True)
    reply.error_message = error.described().message or "the model failed"
    return reply
