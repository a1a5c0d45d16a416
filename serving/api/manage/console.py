"""The console's files. They hold nothing secret: the page asks for the token, and calls the public API."""

import functools
from pathlib import Path

import flask

from serving.api.routing import Routes
from serving.errors import ModelbayError
from serving.management import Management

routes = Routes()

_FOLDER = Path(__file__).parents[2] / "console"
# Not the system's table, which may call a script plain text.
_MEDIA_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
# With no trusted types, the browser itself refuses to read any string as markup.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src 'self' blob:; "
    "media-src blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)


@routes("GET", "/", access="open")
def page(management: Management) -> flask.Response:
    if not flask.request.environ["PATH_INFO"]:  # Its links are relative, so they need the slash.
        return flask.Response(status=308, headers={"Location": f"{management.settings.path_prefix}/"})
    return file(management, "index.html")


@routes("GET", "/console/<path:name>", access="open")
def file(management: Management, name: str) -> flask.Response:
    path = _files().get(name)
    if not path:
        raise ModelbayError("not_found", f"the console has no file {name[:200]!r}")
    headers = {"Content-Security-Policy": _POLICY, "Cache-Control": "no-cache"}
    response = flask.Response(path.read_bytes(), headers=headers, mimetype=_MEDIA_TYPES[path.suffix])
    response.add_etag()
    response.make_conditional(flask.request)
    return response


@functools.cache
def _files() -> dict[str, Path]:
    """By their names in a URL. A name is only ever looked up, so it cannot lead out of the folder."""
    found = (path for path in _FOLDER.rglob("*") if path.suffix in _MEDIA_TYPES)
    return {path.relative_to(_FOLDER).as_posix(): path for path in found}
