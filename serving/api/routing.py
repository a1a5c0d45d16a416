"""Declare routes once, for the app and for the OpenAPI description.

A view is a typed function. Its kind says where it runs:

- `async def view(service: Service, http: HttpRequest, ...)` runs on the event loop, and is cancelled if its
  client leaves.
- `def view(management: Management, ...)` runs under Flask, in a thread, and may block.

Either also takes the path's parameters, and optionally `query` and `body` (each a `Record`). It returns a
msgspec struct, a `Reply` that gives one another status, or a response: `Response` on the loop, and Flask's
own under Flask. A view on the loop that has streamed its answer returns None.
"""

import functools
import inspect
import typing
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeVar

from werkzeug.routing import Map, Rule

from settings.checking import Record
from settings.keys import Role

Access = Literal["open", "predict", "metrics", "read", "deploy", "admin", "server"]
"""The lowest role that may use a route. `metrics` is `read` unless they are public. `server` is `admin`
without a limit on backends."""
T = TypeVar("T")
View = TypeVar("View", bound=Callable[..., Any])

_MAX_CACHED_PATH = 256


@dataclass(frozen=True)
class Reply(Generic[T]):
    content: T
    status: int


@dataclass(eq=False, slots=True)
class Route:
    method: str
    path: str
    view: Callable[..., Any]
    access: Access = "server"
    action: str | None = None
    """What the audit trail calls it. Such a route also takes a `reason`."""
    audited_from: Role = "predict"
    """Below this role, a caller changes only what is its own, and only its denials are entered."""
    statuses: tuple[int, ...] = (200,)
    is_transfer: bool = False
    """Whether it reads or writes whole bundles. Only so many of those run at once."""
    direct: bool = False
    """Whether it may take the server's direct path: it is a POST on the loop, and does not stream."""
    invalid_status: int = 400
    """The status of invalid_input, for a client that expects another."""
    operation_id: str | None = None
    """For a view that stands at several paths or methods. Default: the view's name."""
    described: dict[str, Any] = field(default_factory=dict)
    """What the view's types cannot say: `takes` and `gives`, each a schema or type by media type."""

    # From the view's signature.
    runs_on_loop: bool = field(init=False)
    query_type: type[Record] | None = field(init=False)
    body_type: type[Record] | None = field(init=False)
    has_records: bool = field(init=False)

    def __post_init__(self) -> None:
        annotations = inspect.get_annotations(self.view)
        self.runs_on_loop = inspect.iscoroutinefunction(self.view)
        self.query_type = annotations.get("query")
        self.body_type = annotations.get("body")
        self.has_records = bool(self.query_type or self.body_type)

    @property
    def name(self) -> str:
        """Its operationId. Under /v2, a view may stand at two paths."""
        if self.operation_id:
            return self.operation_id
        if not self.path.startswith("/v2"):
            return self.view.__name__
        return f"v2_{self.view.__name__}" + ("_of_version" if "<version>" in self.path else "")

    def result_type(self) -> Any:
        kind = inspect.get_annotations(self.view)["return"]
        return typing.get_args(kind)[0] if getattr(kind, "__origin__", None) is Reply else kind

    def content_and_status(self, result: Any) -> tuple[Any, int]:
        """For a view's struct or `Reply`."""
        return (result.content, result.status) if isinstance(result, Reply) else (result, self.statuses[0])


class Routes(list[Route]):
    """One module's routes. Call it to decorate a view."""

    def __call__(self, method: str, path: str, **details: Any) -> Callable[[View], View]:
        def declare(view: View) -> View:
            self.append(Route(method, path, view, **details))
            return view

        return declare


class Router:
    """Finds the route for a method and a path. Owned by the app, on the event loop."""

    def __init__(self, routes: Iterable[Route]) -> None:
        rules = [Rule(route.path, endpoint=route, methods=[route.method]) for route in routes]
        self._urls = Map(rules, strict_slashes=False, merge_slashes=False).bind("")
        self._match_cached = functools.lru_cache(maxsize=4096)(self._match)

    def match(self, method: str, path: str) -> tuple[Route, dict[str, Any]]:
        """The route, and its path's parameters, which must not be changed. Raises werkzeug's 404 and 405."""
        return self._match_cached(method, path) if len(path) < _MAX_CACHED_PATH else self._match(method, path)

    def _match(self, method: str, path: str) -> tuple[Route, dict[str, Any]]:
        route, parameters = self._urls.match(path or "/", method)
        return route, dict(parameters)
