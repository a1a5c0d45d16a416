"""Python models for Triton. Those in `REPOSITORY` run on the real one too, which has NumPy 1 and no torch."""

import textwrap

DATATYPES = (
    *("BOOL", "UINT8", "UINT16", "UINT32", "UINT64", "INT8", "INT16", "INT32", "INT64"),
    *("FP16", "FP32", "FP64", "BF16", "BYTES"),
)
_IMPORTS = """
import asyncio, json, os, threading, time
import numpy as np
import triton_python_backend_utils as pb

def given(request, name):
    tensor = pb.get_input_tensor_by_name(request, name)
    return None if tensor is None else tensor.as_numpy()

def answer(**arrays):
    return pb.InferenceResponse([pb.Tensor(name, array) for name, array in arrays.items()])

def as_text(value):
    return np.array([json.dumps(value)], dtype=object)
"""


def tensor(kind, name, datatype, dims="-1", more=""):
    config_type = "TYPE_" + datatype.replace("BYTES", "STRING")
    return f'{kind} {{ name: "{name}" data_type: {config_type} dims: [{dims}] {more} }}\n'


def model(config, source, version=1, **siblings):
    """A model folder's files. Without a config it has no config.pbtxt."""
    files = {f"{version}/model.py": _IMPORTS + textwrap.dedent(source)}
    files |= {f"{version}/{name}.py": text for name, text in siblings.items()}
    return files if config is None else files | {"config.pbtxt": f'backend: "python"\n{config}'}


X_TO_Y = tensor("input", "x", "INT32") + tensor("output", "y", "INT32")
DECOUPLED = "model_transaction_policy { decoupled: true }\n"

# Gives each input back. BF16 has to go through DLPack.
ECHO = model(
    "".join(
        tensor("input", datatype, datatype, "-1, -1", "optional: true")
        + tensor("output", f"{datatype}_out", datatype, "-1, -1")
        for datatype in DATATYPES
    ),
    """
    def copy(tensor):
        name = tensor.name() + "_out"
        if tensor.name() == "BF16":
            return pb.Tensor.from_dlpack(name, tensor.to_dlpack())
        if tensor.name() == "FP32":
            return pb.Tensor(name, np.from_dlpack(tensor).copy())
        return pb.Tensor(name, tensor.as_numpy())

    class TritonPythonModel:
        def execute(self, requests):
            return [pb.InferenceResponse([copy(tensor) for tensor in each.inputs()]) for each in requests]
    """,
)

SUMS = model(
    "max_batch_size: 4 dynamic_batching {}\n"
    + tensor("input", "x", "INT32")
    + tensor("input", "scale", "INT32", "1", "reshape { shape: [] } optional: true")
    + tensor("output", "sum", "INT32", "1", "reshape { shape: [] }")
    + tensor("output", "seen", "BYTES", "1"),
    """
    class TritonPythonModel:
        def execute(self, requests):
            return [self.respond(request) for request in requests]

        def respond(self, request):
            x, scale = given(request, "x"), given(request, "scale")
            total = x.sum(axis=1, dtype=np.int64) * (1 if scale is None else scale)
            shapes = {tensor.name(): tensor.shape() for tensor in request.inputs()}
            seen = np.array([[json.dumps(shapes, sort_keys=True)]] * len(x), dtype=object)
            return answer(sum=total, seen=seen, undeclared=total)
    """,
)

# Has no config.pbtxt, and is async.
COMPLETED = model(
    None,
    """
    class TritonPythonModel:
        @staticmethod
        def auto_complete_config(config):
            config.add_input({"name": "x", "data_type": "TYPE_INT32", "dims": [2]})
            config.add_input({"name": "z", "data_type": "TYPE_INT32", "dims": [2], "optional": True})
            config.add_output({"name": "y", "data_type": "TYPE_INT32", "dims": [2]})
            config.set_max_batch_size(2)
            config.set_dynamic_batching()
            return config

        def initialize(self, args):
            config = json.loads(args["model_config"])
            self.dtype = pb.triton_string_to_numpy(pb.get_output_config_by_name(config, "y")["data_type"])
            self.offset = config["max_batch_size"]
            self.loop = None

        async def execute(self, requests):
            self.loop = self.loop or asyncio.get_running_loop()
            assert self.loop is asyncio.get_running_loop()
            await asyncio.sleep(0)
            return [answer(y=(given(each, "x") + self.offset).astype(self.dtype)) for each in requests]
    """,
)

# Does what its input says.
MOODS = model(
    tensor("input", "mood", "BYTES", "1") + tensor("output", "y", "BYTES"),
    """
    class TritonPythonModel:
        def execute(self, requests):
            [request] = requests
            mood = given(request, "mood")[0].decode()
            if mood.isupper():
                error = pb.TritonError("the model says:  " + mood, getattr(pb.TritonError, mood))
                return [pb.InferenceResponse([pb.Tensor("y", as_text(0))], error)]
            return getattr(self, mood)(request)

        def default_code(self, request):
            return [pb.InferenceResponse(error=pb.TritonError("the model says no"))]

        def raises(self, request):
            raise ValueError("the model says no")

        def raises_own(self, request):
            raise pb.TritonModelException("the model says no")

        def too_few(self, request):
            return []

        def no_list(self, request):
            return answer()

        def no_response(self, request):
            return [np.zeros(1)]

        def unicode_array(self, request):
            return [answer(y=np.array(["a"]))]

        def nothing(self, request):
            return [pb.InferenceResponse()]

        def objects(self, request):
            return [answer(y=np.array([1.5, "é", b"b", None], dtype=object))]

        def fixed_width(self, request):
            return [answer(y=np.array([b"a", b"bcd"]))]

        def later(self, request):
            def send():
                sender = request.get_response_sender()
                sender.send(answer(y=as_text("later")), pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)

            threading.Timer(0.01, send).start()
    """,
)

# Reports what it is told. Its class is in a sibling, and version 3 is the one to serve.
ABOUT = {
    "config.pbtxt": 'name: "about" backend: "python"\n'
    + 'parameters { key: "greeting" value { string_value: "hé" } }\n'
    + "instance_group { name: 'main' kind: KIND_CPU }\n"
    + tensor("input", "x", "INT32")
    + tensor("output", "args", "BYTES", "1")
    + tensor("output", "request", "BYTES", "1"),
    "1/model.py": "raise RuntimeError('not this version')",
    "3/model.py": "from .about_model import TritonPythonModel",
    "3/weights.txt": "three",
    "3/about_sibling.py": "PLACE = 'version'",
    "about_shared.py": "PLACE = 'model'",
    "3/about_model.py": _IMPORTS
    + textwrap.dedent("""
    import about_shared, about_sibling

    class TritonPythonModel:
        def initialize(self, args):
            pb.Logger.log_info("the model has started")
            self.args = dict(args)
            folder = os.path.join(self.args.pop("model_repository"), args["model_version"])
            assert os.path.samefile(folder, pb.get_model_dir())
            with open(os.path.join(folder, "weights.txt")) as file:
                self.args["weights"] = file.read()
            self.args["model_config"] = json.loads(args["model_config"])["parameters"]
            self.args["imports"] = [about_sibling.PLACE, about_shared.PLACE]

        def execute(self, requests):
            [request] = requests
            told = {
                "id": request.request_id(),
                "parameters": json.loads(request.parameters()),
                "wanted": sorted(request.requested_output_names()),
                "sequence": [request.correlation_id(), request.flags()],
                "is_cancelled": request.is_cancelled(),
            }
            return [answer(args=as_text(self.args), request=as_text(told))]

        def finalize(self):
            pb.Logger.log("the model has ended", pb.Logger.WARNING)
    """),
}

# Sends each element of x as a response, from where the parameter `by` says, and ends as `end` says.
COUNTER = model(
    X_TO_Y + DECOUPLED,
    """
    FINAL = pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL

    class TritonPythonModel:
        def execute(self, requests):
            [request] = requests
            if json.loads(request.parameters()).get("by") == "thread":
                threading.Thread(target=self.count, args=(request,)).start()
            else:
                self.count(request)

        def count(self, request):
            sender = request.get_response_sender()
            for value in given(request, "x"):
                sender.send(answer(y=np.array([value], np.int32)))
            end = json.loads(request.parameters()).get("end")
            if end == "raise":
                raise ValueError("the model says no")
            if end == "error":
                sender.send(pb.InferenceResponse(error=pb.TritonError("the model says no")), FINAL)
            elif end == "response":
                sender.send(answer())
                sender.send(answer(y=np.array([0], np.int32)), flags=FINAL)
            else:
                sender.send(flags=FINAL)
    """,
)

REPOSITORY = {
    "echo": ECHO,
    "sums": SUMS,
    "completed": COMPLETED,
    "moods": MOODS,
    "about": ABOUT,
    "counter": COUNTER,
}


def code_completer(organisation, name):
    """Like FauxPilot's: it fetches its weights by name, and gives int64 where its config says INT32."""
    parameters = {"org_name": organisation, "model_name": name, "use_half": "0"}
    return model(
        "max_batch_size: 4\n"
        + tensor("input", "input_ids", "INT32")
        + tensor("input", "request_output_len", "INT32", "1", "reshape { shape: [] }")
        + tensor("input", "temperature", "FP32", "1", "reshape { shape: [] } optional: true")
        + tensor("output", "output_ids", "INT32", "-1, -1")
        + "".join(
            f'parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}\n'
            for key, value in parameters.items()
        ),
        """
        import torch
        from torch.utils import dlpack
        from transformers import AutoModelForCausalLM

        class TritonPythonModel:
            def initialize(self, args):
                parameters = json.loads(args["model_config"])["parameters"]
                values = {key: entry["string_value"] for key, entry in parameters.items()}
                self.model = AutoModelForCausalLM.from_pretrained(
                    "{org_name}/{model_name}".format(**values),
                    dtype=torch.float16 if values["use_half"] == "1" else torch.float32,
                )

            def execute(self, requests):
                return [self.complete(request) for request in requests]

            def complete(self, request):
                prompt = dlpack.from_dlpack(pb.get_input_tensor_by_name(request, "input_ids").to_dlpack())
                count = int(given(request, "request_output_len")[0])
                tokens = self.model.generate(prompt.long(), max_new_tokens=count, do_sample=False)
                output = pb.Tensor.from_dlpack("output_ids", dlpack.to_dlpack(tokens[:, None]))
                return pb.InferenceResponse([output])
        """,
    )
