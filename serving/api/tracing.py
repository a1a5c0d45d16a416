"""OpenTelemetry spans, made once a request has ended. Only a server with `traces_endpoint` imports this."""

import asyncio
import functools
import importlib.metadata
import logging
import re
import time
from collections.abc import Iterator

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import Span, SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from serving.access.rate_limit import RateLimit
from serving.api.request import HttpRequest
from serving.api.routing import Route
from serving.concurrency import run_blocking
from serving.errors import ModelbayError
from serving.pool.request import Run

_Attributes = dict[str, str | int | float]

_FLUSH_SECONDS = 2.0
_SECONDS_BETWEEN_WARNINGS = 60
_MAX_TEXT_LENGTH = 300
_TOKEN_ATTRIBUTES = {
    "input_tokens": "gen_ai.usage.input_tokens",
    "output_tokens": "gen_ai.usage.output_tokens",
    "cached_tokens": "gen_ai.usage.cache_read.input_tokens",
}
# By the conventions, a server's span fails only where the server is at fault.
_GRPC_SERVER_FAULTS = (
    "UNKNOWN",
    "DEADLINE_EXCEEDED",
    "UNIMPLEMENTED",
    "INTERNAL",
    "UNAVAILABLE",
    "DATA_LOSS",
)

log = logging.getLogger("modelbay")


class Tracer:
    """Owned by the server, on the event loop. The SDK's own thread sends the spans, from a bounded queue."""

    def __init__(self, endpoint: str) -> None:
        _limit_library_log()
        try:
            self._provider = TracerProvider(resource=_resource(), shutdown_on_exit=False)
            self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint)))
        except ValueError as error:
            message = f"tracing cannot start: {error}; check the OTEL_* variables, or unset traces_endpoint"
            raise ModelbayError("invalid_input", message) from None
        self._tracer = self._provider.get_tracer("modelbay")
        self._propagator = TraceContextTextMapPropagator()
        self._clock_offset = 0

    def record_http(self, http: HttpRequest, route: Route) -> None:
        template = http.settings.path_prefix + _template(route.path)
        span = self._start(http, f"{http.method} {template}")
        if not span.is_recording():
            return
        attributes: _Attributes = {
            "http.request.method": http.method,
            "http.route": template,
            "url.path": (http.settings.path_prefix + http.path)[:_MAX_TEXT_LENGTH],
            "url.scheme": "https" if http.settings.tls_certificate else "http",
        }
        is_cancelled = http.error_code == "cancelled"
        if http.has_responded or not is_cancelled:
            attributes["http.response.status_code"] = http.status
        broke_off = http.error_code is not None and http.status < 400 and not is_cancelled
        self._end(span, http, attributes, has_failed=http.status >= 500 or broke_off)

    def record_grpc(self, http: HttpRequest, status: str) -> None:
        """For a unary call, or for one message of a stream. `status` is the name of a gRPC status."""
        method = http.path.removeprefix("/")
        span = self._start(http, method)
        if not span.is_recording():
            return
        attributes: _Attributes = {"rpc.system.name": "grpc", "rpc.method": method, "rpc.status_code": status}
        self._end(span, http, attributes, has_failed=status in _GRPC_SERVER_FAULTS)

    async def close(self) -> None:
        """Send the spans that are left. It gives up on a collector that is down or slow."""
        try:
            await asyncio.wait_for(run_blocking(self._provider.shutdown), _FLUSH_SECONDS)
        except TimeoutError:
            log.warning("the last spans are dropped, as the collector took over %g s", _FLUSH_SECONDS)

    def _start(self, http: HttpRequest, name: str) -> Span:
        context = None
        if parent := http.header(b"traceparent"):
            headers = {"traceparent": parent, "tracestate": http.header(b"tracestate") or ""}
            context = self._propagator.extract(headers)
        # The wall clock may be set while the server runs. Read once a request, it keeps the spans in order.
        self._clock_offset = time.time_ns() - time.monotonic_ns()
        return self._tracer.start_span(
            name, context, SpanKind.SERVER, start_time=self._timestamp(http.started)
        )

    def _end(self, span: Span, http: HttpRequest, attributes: _Attributes, *, has_failed: bool) -> None:
        ended_at = time.monotonic()
        span.set_attributes(attributes)
        span.set_attributes(_request_attributes(http))
        if has_failed:
            _mark_failed(span, http.error_code or str(http.status))
        context = set_span_in_context(span)
        for run in http.runs or ():
            labels = _model_attributes(run)
            stages = list(_stages(run))
            for position, (stage, start, end) in enumerate(stages, start=1):
                child = self._tracer.start_span(
                    stage, context, attributes=labels, start_time=self._timestamp(start)
                )
                if position == len(stages) and run.error_code not in (None, "cancelled"):
                    _mark_failed(child, str(run.error_code))
                child.end(self._timestamp(end))
        span.end(self._timestamp(ended_at))

    def _timestamp(self, moment: float) -> int:
        return int(moment * 1e9) + self._clock_offset


@functools.cache
def _template(route_path: str) -> str:
    """With each parameter as {name}."""
    return re.sub(r"<(?:\w+:)?(\w+)>", r"{\1}", route_path)


def _stages(run: Run) -> Iterator[tuple[str, float, float]]:
    """Each one's name, start and end. A worker reports only lengths, so its stages are laid end to end."""
    has_loaded = run.started_at is not None or run.loaded_at < run.ended_at
    if run.loaded_at > run.arrived:
        yield "load", run.arrived, run.loaded_at
    if has_loaded:
        yield "queue", run.loaded_at, run.started_at or run.ended_at
    if run.started_at is None:
        return
    if run.error_code:
        yield "inference", run.started_at, run.ended_at
        return
    start = run.started_at
    lengths = {"preprocess": run.preprocess, "inference": run.inference, "postprocess": run.postprocess}
    total, available = sum(lengths.values()), run.ended_at - start
    scale = available / total if total > available else 1  # Several workers may have run side by side.
    for stage, seconds in lengths.items():
        end = min(start + seconds * scale, run.ended_at)
        yield stage, start, end
        start = end


def _request_attributes(http: HttpRequest) -> _Attributes:
    """Of an error, only the code: its message may quote the input."""
    attributes: _Attributes = {"modelbay.request_id": http.id, "modelbay.key": http.caller.name}
    if user_agent := http.header(b"user-agent"):
        attributes["user_agent.original"] = user_agent[:_MAX_TEXT_LENGTH]
    if http.error_code:
        attributes["modelbay.error_code"] = http.error_code
    if not http.runs:
        return attributes

    run = _decisive_run(http.runs, http.error_code)
    attributes |= _model_attributes(run)
    attributes["modelbay.items"] = run.items
    if run.batch_size:
        attributes["modelbay.batch_size"] = run.batch_size
    if run.first_token_at:
        attributes["modelbay.time_to_first_token"] = run.first_token_at - http.runs[0].arrived
    return attributes | {name: run.usage[key] for key, name in _TOKEN_ATTRIBUTES.items() if key in run.usage}


def _decisive_run(runs: list[Run], error_code: str | None) -> Run:
    """The one whose result the caller got. In a trial that is the last answer, or the first such failure."""
    candidates = runs if error_code else reversed(runs)
    return next((run for run in candidates if run.error_code == error_code), runs[-1])


def _model_attributes(run: Run) -> _Attributes:
    model, _, version = run.model.partition(":")
    return {"modelbay.backend": run.backend, "modelbay.model": model, "modelbay.version": version}


def _mark_failed(span: Span, code: str) -> None:
    span.set_attribute("error.type", code)
    span.set_status(StatusCode.ERROR, code)


def _resource() -> Resource:
    """The SDK reads the OTEL_* variables. What they leave open is filled in."""
    resource = Resource.create()
    defaults = Resource({"service.version": importlib.metadata.version("modelbay")})
    if str(resource.attributes["service.name"]).startswith("unknown_service"):
        resource = resource.merge(Resource({"service.name": "modelbay"}))
    return defaults.merge(resource)


class _OccasionalWarnings(logging.Handler):
    """Passes on few of the SDK's warnings, as it has one for each retry and each dropped span.

    Any thread may log; `logging` holds the handler's lock.
    """

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._limit = RateLimit(1 / _SECONDS_BETWEEN_WARNINGS, burst=2)

    def emit(self, record: logging.LogRecord) -> None:
        if record.name == "opentelemetry.util.re":  # Its message quotes the header, with the credentials.
            log.warning("tracing: an entry of OTEL_EXPORTER_OTLP_HEADERS is ignored; write it as name=value")
        elif self._limit.take():
            log.warning("tracing: %s", record.getMessage())


def _limit_library_log() -> None:
    library = logging.getLogger("opentelemetry")
    library.propagate = False
    library.handlers = [_OccasionalWarnings()]
    logging.getLogger("opentelemetry.trace.span").setLevel(logging.ERROR)  # A client's bad `tracestate`.
