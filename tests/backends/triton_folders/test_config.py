"""Reading a Triton folder: its layout, its config, and the checks that follow from that."""

import subprocess
import sys

import numpy as np
import pytest

from backends.errors import BundleError, InputError
from backends.plugins.base import Bundle
from backends.triton_folders import config, layout, support
from backends.triton_folders.signature import Signature, protocol_hints
from tests.backends.triton_folders.folders import DOUBLE, floats, tensor

VERSIONS = ["config.pbtxt", "1/model.py", "2/model.py", "10/model.py", "011/model.py", "old/model.py", "12"]


@pytest.fixture
def bundle(folder):
    return lambda files: Bundle(path=folder(files), files=sorted(files), options={})


@pytest.mark.parametrize(
    ("files", "models"),
    [
        (["b/config.pbtxt", "b/1/model.onnx", "a/1/model.py", "README.md", "notes/a.txt"], ["a", "b"]),
        (["a/config.pbtxt", "a/1/model.py", "steps/config.pbtxt"], ["a", "steps"]),
        (["a/1/model.onnx/model.onnx", "b/1/model.pt"], ["a", "b"]),
        (["a/config.pbtxt", "a/1/model.onnx"], ["a"]),
        (["a/1/model.py"], ["a"]),
        (["config.pbtxt", "1/model.py"], []),
        (["a/1/model.onnx"], []),
        (["a/1/saved_model.pb"], []),
        (["a/config.pbtxt", "a/1/model.savedmodel/saved_model.pb"], []),
        (["code/1/model.py", "weights/net.pt"], []),
        (["checkpoint-1/config.json", "checkpoint-1/model.safetensors", "runs/1/events"], []),
        (["handler.py", "a/config.pbtxt", "a/1/model.onnx", "b/1/model.pt"], []),
    ],
)
def test_a_repository_is_told_from_a_bundle(folder, files, models):
    found = layout.models_in_repository(folder(dict.fromkeys(files, "")))
    assert [path.name for path in found] == models


@pytest.mark.parametrize(
    ("policy", "allowed"),
    [
        ("", [10]),
        ("latest { num_versions: 2 }", [2, 10]),
        ("latest { num_versions: 9 }", [1, 2, 10]),
        ("all {}", [1, 2, 10]),
        ("specific { versions: [2, 1, 7] }", [1, 2]),
        ("specific { versions: 11 }", []),
    ],
)
def test_the_highest_allowed_version_is_served(policy, allowed):
    parsed = config.parse(f"version_policy {{ {policy} }}")
    assert config.allowed_versions(parsed, VERSIONS) == allowed
    assert config.served_version(parsed, VERSIONS) == max(allowed, default=None)


def test_the_config_has_integers_and_defaults():
    parsed = config.parse(
        'platform: "onnxruntime_onnx" max_batch_size: 8 dynamic_batching { max_queue_delay_microseconds: 5 }'
        'parameters { key: "a" value { string_value: "b" } }'
        + tensor("input", "x", "STRING", [1], "reshape { shape: [] }")
    )
    assert parsed["input"] == [
        {
            **{"name": "x", "data_type": "TYPE_STRING", "format": "FORMAT_NONE", "dims": [1]},
            **{"reshape": {"shape": []}, "is_shape_tensor": False, "allow_ragged_batch": False},
            **{"optional": False, "is_non_linear_format_io": False},
        }
    ]
    assert (parsed["backend"], parsed["default_model_filename"]) == ("onnxruntime", "model.onnx")
    assert (parsed["output"], parsed["parameters"]) == ([], {"a": {"string_value": "b"}})
    assert parsed["dynamic_batching"]["max_queue_delay_microseconds"] == 5
    assert parsed["dynamic_batching"]["preferred_batch_size"] == [8]
    assert "sequence_batching" not in parsed
    assert config.from_dict(parsed) == parsed


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(bundle, encoding):
    text = "# café\n" + tensor("output", "y", more='label_filename: "names.txt"')
    files = {"config.pbtxt": text, "names.txt": "é\n\nc\n"}
    saved = bundle({name: content.replace("\n", "\r\n").encode(encoding) for name, content in files.items()})
    assert config.read(saved) == config.parse(text)
    assert protocol_hints(config.read(saved), saved).labels == {"y": ["é", "", "c"]}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('name: "a"\ninput [ { nme: "x" } ]', 'line 2, column 11: .* no field named "nme"'),
        ("input { data_type: FP32 }", "line 1, column 20: .*FP32"),
        ("input { data_type: 77 }", "77 is not a valid data_type"),
        ("input { data_type: 99999999999999999999 }", "out of range"),
    ],
)
def test_a_syntax_error_is_located(text, cause):
    with pytest.raises(BundleError, match=cause):
        config.parse(text)


def test_a_change_to_a_config_does_not_reach_its_next_reader():
    config.parse(DOUBLE)["input"][0]["dims"].append(7)
    assert config.parse(DOUBLE)["input"][0]["dims"] == [2]


def test_the_config_is_read_without_grpc_and_beside_it():
    script = (
        "import sys; from backends.triton_folders import config; config.parse('');"
        "assert 'grpc' not in sys.modules; import tritonclient.grpc; config._message_class.cache_clear();"
        "assert config.parse('max_batch_size: 2')['max_batch_size'] == 2"
    )
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('platform: "ensemble"', "ensembles are not served"),
        ('platform: "tensorrt_plan"', "TensorRT"),
        ('backend: "vllm"', 'backend "vllm" is not served'),
        ('platform: "tensorflow_graphdef"', "tensorflow_graphdef"),
        ("sequence_batching {}", "sequence_batching"),
        ('batch_input { target_name: "n" }', "batch_input"),
        ('model_repository_agents { agents { name: "checksum" } }', "checksum"),
        ("version_policy { specific { versions: 5 } }", r"allows none .*\(1, 2, 10\)"),
        ("max_batch_size: -1", "negative"),
        (tensor("input", "x") * 2, 'two inputs named "x"'),
        (tensor("input", "x", dims=[0]), "size below 1"),
        (tensor("output", "y", more="reshape { shape: [3] }"), "cannot be reshaped"),
    ],
)
def test_what_is_not_served_is_refused_by_name(text, cause):
    with pytest.raises(BundleError, match=cause):
        support.refuse_unsupported(config.parse(text), VERSIONS)


def test_the_config_becomes_settings_or_is_listed_as_ignored():
    parsed = config.parse(
        """max_batch_size: 8 version_policy { all {} } response_cache { enable: true }
        instance_group [ { count: 2 kind: KIND_CPU }, { kind: KIND_CPU }, { count: 5 passive: true } ]
        dynamic_batching { preferred_batch_size: 4 default_queue_policy { max_queue_size: 9 } }
        optimization { graph { level: 1 } }"""
    )
    settings = {"workers": 3, "device": "cpu", "max_batch_size": 8, "max_queue": 9}
    assert support.default_settings(parsed) == settings
    ignored, versions = support.warnings(parsed, VERSIONS)
    assert ignored.endswith(
        "response_cache, optimization.graph, instance_group.passive, dynamic_batching.preferred_batch_size"
    )
    assert "only version 10 is served, where Triton would also serve 1, 2" in versions

    assert support.warnings(config.parse(DOUBLE + "dynamic_batching {}"), VERSIONS) == []
    assert support.default_settings(config.parse("instance_group { kind: KIND_GPU }")) == {}


@pytest.fixture(scope="module")
def signature():
    return Signature(
        config.parse(
            "max_batch_size: 2 "
            + tensor("input", "x", dims=[-1, 4], more="reshape { shape: [-1, 2, 2] }")
            + tensor("input", "text", "STRING", [1], "optional: true reshape { shape: [] }")
            + tensor("output", "y", dims=[1], more="reshape { shape: [] }")
        )
    )


def test_reshape_is_applied_and_undone(signature):
    arrays = signature.check(signature.cast({"x": np.ones((2, 3, 4)).tolist(), "text": [["é"], ["b"]]}))
    assert (arrays["x"].shape, arrays["x"].dtype) == ((2, 3, 2, 2), np.float32)
    assert arrays["text"].tolist() == ["é".encode(), b"b"]
    assert signature.rows(arrays) == 2
    assert signature.restore({"y": floats([1, 2])})["y"].tolist() == [[1], [2]]
    assert signature.restore({"y": floats([[1, 2]])})["y"].shape == (1, 2)
    assert [spec.shape for spec in signature.input_specs] == [("batch", "any", 4), ("batch", 1)]


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({}, '"x" is missing'),
        ({"txt": floats([1])}, 'did you mean "text"'),
        ({"x": np.ones((1, 1, 4))}, "is FP64; this model takes FP32"),
        ({"x": np.ones((1, 1, 5), "f")}, r"has shape \[1, 1, 5\]; this model takes \[batch, any, 4\]"),
        ({"x": np.ones((3, 1, 4), "f")}, "3 rows, and this model's max_batch_size is 2"),
        ({"x": np.ones((2, 1, 4), "f"), "text": np.array([[b"a"]], object)}, "batch size must be the same"),
    ],
)
def test_a_request_is_checked_as_triton_does(signature, arrays, cause):
    with pytest.raises(InputError, match=cause):
        signature.check(arrays)
