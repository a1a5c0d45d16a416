"""Handlers for TorchServe, archives that its real archiver makes of them, and its own worker's answers."""

import io
import logging
import struct
import sys
import tempfile
import types
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests import bundles

# Shows what it was given, or does what the header X-Do or the body says.
FUNCTION = """
from ts.utils.util import PredictionException

def handle(data, context):
    if data is None:
        return None
    results = [obey(row, context, index) for index, row in enumerate(data)]
    return results[:-1] if "short" in results else results

def obey(row, context, index):
    body = row.get("body")
    order = context.get_request_header(index, "X-Do") or (body if isinstance(body, str) else "")
    word, _, rest = order.partition(" ")
    if word == "raise":
        raise ValueError("a secret")
    if word == "refuse":
        raise PredictionException("not this \\u00e9", int(rest))
    if word == "status":
        context.set_response_status(int(rest), context.get_request_header(index, "X-Phrase") or "Own", index)
        context.set_response_content_type(index, "text/x-own")
        context.set_response_header(index, "X-Own", "yes")
        return "own body"
    if word == "framing":
        for name in ("Content-Length", "Transfer-Encoding", "Connection", "X-Request-Id", "a b", "a\\r\\nb"):
            context.set_response_header(index, name, "2")
        context.set_response_header(index, "X-Lines", "one\\r\\nX-Injected: two")
        return "whole"
    if word == "headers":
        return context.get_all_request_header(index)
    if word == "id":
        return context.get_request_id(index)
    known = {"short": "short", "set": {1}, "bytes": b"\\xff\\0", "json": {"\\u00e9": [1.5, None]}}
    return {**known, "nan": [float("nan")]}.get(word, repr(row))
"""

SUBCLASS = """
import torch
from ts.torch_handler.base_handler import BaseHandler

class Handler(BaseHandler):
    def preprocess(self, data):
        return torch.tensor([row.get("data") or row.get("body") for row in data])

    def postprocess(self, scores):
        scale = self.model_yaml_config["handler"]["scale"]
        return [{self.mapping[str(n)]: scale * x for n, x in enumerate(row)} for row in scores.tolist()]
"""

NET = """
import torch

class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
"""

STREAMING = """
import pathlib, time
from ts.handler_utils.utils import send_intermediate_predict_response

def handle(data, context):
    if data is None:
        return None
    orders = [row["body"] for row in data]
    for piece in ("one ", {"two": 2}):
        send_intermediate_predict_response([piece] * len(data), context.request_ids, "more", 200, context)
        while orders[0].startswith("/") and not pathlib.Path(orders[0]).exists():
            time.sleep(0.01)
    if "raise" in orders:
        raise ValueError("midway")
    return [" three"] * len(data)
"""

_SUFFIXES = {"default": ".mar", "zip-store": ".mar", "no-archive": "", "tgz": ".tar.gz"}


def archive(folder, handler, files=(), *, form="no-archive", name="demo", version="1.0", **given):
    """`handler` is source, or the name of a built-in one. `given` names those of `files` that have a role."""
    from model_archiver import ModelArchiver, ModelArchiverConfig

    folder = Path(tempfile.mkdtemp(dir=folder))
    files = dict(files)
    sources = bundles.write(folder / "sources", {"handler.py": handler, **files})
    extras = [str(sources / file) for file in files if file not in given.values()]
    config = ModelArchiverConfig(
        model_name=name,
        version=version,
        handler=str(sources / "handler.py") if "\n" in handler else handler,
        extra_files=",".join(extras) or None,
        export_path=str(folder),
        archive_format=form,
        **{role: str(sources / file) for role, file in given.items()},
    )
    (folder / "work").mkdir()
    with pytest.MonkeyPatch.context() as patch, _root_logger_kept():
        patch.setattr(tempfile, "tempdir", str(folder / "work"))  # The archiver works in <temp>/<name>.
        ModelArchiver.generate_model_archive(config)
    return folder / f"{name}{_SUFFIXES[form]}"


def subclass_archive(folder, form):
    import torch

    weights = io.BytesIO()
    torch.save({"weight": torch.tensor([[1.0, 2.0], [3.0, 4.0]]), "bias": torch.tensor([0.5, 0.0])}, weights)
    files = {
        "net.py": NET,
        "net.pth": weights.getvalue(),
        "index_to_name.json": '{"0": "cat", "1": "dog"}',
        "model.yaml": "batchSize: 4\nhandler:\n  scale: 10\n",
    }
    roles = {"model_file": "net.py", "serialized_file": "net.pth", "config_file": "model.yaml"}
    return archive(folder, SUBCLASS, files, form=form, **roles)


@contextmanager
def _root_logger_kept():
    root = logging.getLogger()
    level, handlers = root.level, root.handlers[:]
    try:
        yield
    finally:
        root.setLevel(level)
        root.handlers[:] = handlers


@contextmanager
def handlers_in_this_process():
    """Undo what loading a handler does to a process."""
    import PIL.Image

    with pytest.MonkeyPatch.context() as patch, _root_logger_kept():
        patch.chdir(".")
        patch.setattr(sys, "path", [*sys.path])
        patch.setattr(sys, "dont_write_bytecode", True)
        patch.setattr(PIL.Image, "MAX_IMAGE_PIXELS", PIL.Image.MAX_IMAGE_PIXELS)
        patch.setitem(sys.modules, "openvino.torch", None)  # BaseHandler would import it, with its telemetry.
        sys.modules.pop("handler", None)
        try:
            yield
        finally:
            for module in ("handler", "net"):
                sys.modules.pop(module, None)


def torchserves_answer(folder, fields, headers=()):
    """Run a request through TorchServe's own worker code. `fields` are (name, content type, bytes).

    Gives the status, the headers and the body, or for a failed batch its status, None and its message.
    """
    import ts
    from ts.metrics.metric_cache_yaml_impl import MetricsCacheYamlImpl
    from ts.model_loader import TsModelLoader
    from ts.protocol.otf_message_handler import retrieve_msg

    end = struct.pack("!i", -1)
    message = b"I" + _sized("id") + b"".join(_sized(*header) for header in dict(headers).items()) + end
    message += b"".join(_sized(*field) for field in fields) + end + end
    _, batch = retrieve_msg(types.SimpleNamespace(recv=io.BytesIO(message).read))
    frames = []
    with handlers_in_this_process():
        sys.path.insert(0, str(folder))
        metrics = MetricsCacheYamlImpl(str(Path(ts.__file__).parent / "configs/metrics.yaml"))
        service = TsModelLoader().load("demo", str(folder), "handler.py", None, 1, metrics_cache=metrics)
        service.set_cl_socket(types.SimpleNamespace(sendall=frames.append))
        frames.append(service.predict(batch))
    parts = [_read_frame(io.BytesIO(frame)) for frame in frames]
    return *parts[0][:2], b"".join(body for _, _, body in parts)


def _sized(*values):
    encoded = [value.encode() if isinstance(value, str) else value for value in values]
    return b"".join(struct.pack("!i", len(value)) + value for value in encoded)


def _read_frame(stream):
    def number():
        return struct.unpack("!i", stream.read(4))[0]

    def sized():
        return stream.read(number())

    code, message = number(), sized()
    if code != 200:
        return code, None, message
    _id, _content_type, status, _phrase = sized(), sized(), number(), sized()
    return status, {sized().decode().lower(): sized().decode() for _ in range(number())}, sized()
