"""Tiny wheels, and a package index on loopback that serves them."""

import http.server
import threading
from contextlib import suppress
from functools import partial

from tests import bundles

REPORTER = """
import importlib, sys

class Model:
    def __init__(self, context):
        self.package = importlib.import_module(context.options.get("package", "greeting"))

    def predict(self, items, contexts):
        return [{"version": self.package.VERSION, "prefix": sys.prefix} for _ in items]
"""


def _files(name, version, requires, more):
    info = f"{name}-{version}.dist-info"
    metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    files = {
        f"{name}.py": f"VERSION = {version!r}",
        f"{info}/METADATA": "\n".join([*metadata, *(f"Requires-Dist: {each}" for each in requires)]) + "\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        **more,
    }
    files[f"{info}/RECORD"] = "".join(f"{file},,\n" for file in [*files, f"{info}/RECORD"])
    return files


def wheel(name, version, *requires, code=""):
    """The wheel's file name and its bytes."""
    files = _files(name, version, requires, {f"{name}.py": f"VERSION = {version!r}\n{code}"})
    return f"{name}-{version}-py3-none-any.whl", bundles.zipped(files)


def install(site, name, version, files=()):
    """Write a package as pip would have installed it."""
    bundles.write(site, _files(name, version, (), dict(files)))


class Index:
    """While `is_open` is clear, it keeps downloads waiting. While `is_down`, it refuses everything."""

    def __init__(self, folder):
        self.folder, self.requests = folder, []
        self.is_open, self.is_down = threading.Event(), False
        self.is_open.set()
        folder.mkdir()
        index = self

        class Handler(http.server.SimpleHTTPRequestHandler):
            def send_head(self):
                index.requests.append(self.path)
                if index.is_down:
                    return self.send_error(400)
                if self.path.endswith(".whl"):
                    index.is_open.wait(120)
                return super().send_head()

            def handle(self):
                with suppress(ConnectionError):  # uv hangs up on its other requests once one has failed.
                    super().handle()

            def log_message(self, *_):
                pass

        self._server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder))
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        self.variables = {"UV_DEFAULT_INDEX": f"http://127.0.0.1:{self._server.server_port}/"}

    def publish(self, name, version, *requires):
        file, content = wheel(name, version, *requires)
        bundles.write(self.folder / name, {file: content})

    def close(self):
        self.is_open.set()
        self._server.shutdown()
        self._server.server_close()
