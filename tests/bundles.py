"""Bundles and archives, made on the spot."""

import hashlib
import io
import json
import tarfile
import textwrap
import zipfile

# A model that does what its options and its inputs say. An answer names the request and the version.
PUPPET = """
import ctypes, os, subprocess, sys, time
from pathlib import Path
from modelbay import InputError

def wait_for(path):
    while not Path(path).exists():
        time.sleep(0.01)

class Model:
    def __init__(self, context):
        options = self.options = context.options
        if "gate" in options:
            wait_for(options["gate"])
        if "fuse" in options and Path(options["fuse"]).exists():
            print("the fuse has blown")
            ctypes.string_at(0)
        if "fail" in options:
            raise RuntimeError(options["fail"])
        if "child" in options:
            subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])

    def predict(self, items, contexts):
        time.sleep(self.options.get("delay", 0))
        if "notes" in self.options:
            with open(self.options["notes"], "a") as notes:
                notes.writelines(f"{item}\\n" for item in items)
        if "turns" in self.options and Path(self.options["turns"]).exists():
            turns = Path(self.options["turns"])
            return [self.misbehave(turns.read_text() if turns.is_file() else "") for item in items]
        return [self.obey(item) for item in items][: -1 if "short" in items else None]

    def misbehave(self, how):
        return {"echo": float("nan")} if how == "nan" else self.obey(how or "poison")

    def obey(self, item):
        time.sleep(self.options.get("item_delay", 0))
        match item:
            case "poison":
                raise RuntimeError("poisoned")
            case "refuse":
                return InputError("not this one")
            case "exit":
                sys.exit(3)
            case "segfault":
                ctypes.string_at(0)
            case "hang":
                time.sleep(600)
            case "spin":
                ctypes.PyDLL(None).sleep(600)
            case {"print": text}:
                print(text)
            case {"wait": path}:
                Path(path + ".reached").write_text(str(os.getpid()))
                wait_for(path)
        return {"echo": item, "mark": self.options.get("mark")}
"""


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(
            content if isinstance(content, bytes) else textwrap.dedent(content).encode()
        )
    return folder


def tar(files, mode="w", extra=()):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as archive:
        for name, content in files.items():
            data = content.encode() if isinstance(content, str) else content
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
        for entry in extra:
            archive.addfile(entry)
    return buffer.getvalue()


def special(name, kind, target=""):
    entry = tarfile.TarInfo(name)
    entry.type, entry.linkname = kind, target
    return entry


def zipped(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def onnx_model(nodes=None, inputs=None, outputs=None, weights=(), functions=()):
    """By default y = x + x, on float32 [batch, 2]. Values are {name: (type, shape)}, or {name: TypeProto}."""
    from onnx import TensorProto, helper

    def specs(values):
        return [
            helper.make_tensor_value_info(name, getattr(TensorProto, kind[0]), kind[1])
            if isinstance(kind, tuple)
            else helper.make_value_info(name, kind)
            for name, kind in values.items()
        ]

    inputs = {"x": ("FLOAT", ["batch", 2])} if inputs is None else inputs
    outputs = outputs or {"y": inputs["x"]}
    nodes = [helper.make_node(*node[:3], **dict(*node[3:])) for node in nodes or [("Add", ["x", "x"], ["y"])]]
    graph = helper.make_graph(nodes, "test", specs(inputs), specs(outputs), list(weights))
    versions = {node.domain: 3 if node.domain == "ai.onnx.ml" else 1 for node in nodes} | {"": 17}
    operators = [helper.make_opsetid(*pair) for pair in versions.items()]
    return helper.make_model(graph, opset_imports=operators, ir_version=9, functions=list(functions))


def ai_serving(impl, files, *, pre, post, labels=("cat", "dog"), **more):
    """A tar.gz as AI-Serving packs it. `pre` and `post` are the bodies of its two functions of `data`."""
    config = {"name": "pets", "version": "1", "labels": labels, "head": "fc", "bone": "net", "impl": impl}
    implhash = hashlib.md5(f"{''.join(labels)}fcnet{impl}".encode()).hexdigest()
    config |= {"implhash": implhash, "modelext": "", **more}
    for name, body in (("pre_dataprocess", pre), ("post_dataprocess", post)):
        code = textwrap.indent(textwrap.dedent(body), "    ")
        files = {f"{name}.py": f"import json\nimport numpy as np\n\ndef {name}(data):\n{code}", **files}
    files = {"distros.json" if "threshold" in more else "configs.json": json.dumps(config, indent=2), **files}
    return tar({f"{implhash}/{name}": each for name, each in files.items() if each is not None}, "w:gz")


def plugin(name, source):
    """The files of an installed package that registers one module as a plugin."""
    return {
        f"{name}.py": source,
        f"{name}-1.dist-info/METADATA": f"Name: {name}\nVersion: 1\n",
        f"{name}-1.dist-info/entry_points.txt": f"[modelbay]\n{name} = {name}\n",
    }
