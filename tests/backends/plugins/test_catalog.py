from importlib.metadata import EntryPoint, entry_points

import pytest

from backends.errors import BundleError
from backends.plugins.catalog import Catalog


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("import absent_library", "absent_library"),
        ("raise SystemExit(1)", "SystemExit"),
        ("@hookimpl\ndef modelbay_runtime(): ...", "unknown hook 'modelbay_runtime'"),
        ("@hookimpl\ndef modelbay_runtimes(extra): ...", "extra"),
        ("@hookimpl\ndef modelbay_runtimes(): return [1]", "not an instance of modelbay.Runtime"),
        ("from backends.runtimes.onnx.plugin import modelbay_runtimes", 'already provides "onnx"'),
    ],
)
def test_a_broken_plugin_is_listed_with_its_reason_and_the_rest_work(folder, name, monkeypatch, code, reason):
    monkeypatch.syspath_prepend(folder({f"{name}.py": f"from modelbay import hookimpl\n{code}"}))
    catalog = Catalog([EntryPoint("a-broken", name, "modelbay"), *entry_points(group="modelbay")])
    *working, broken = catalog.runtimes()
    assert working == Catalog().runtimes()
    assert {"onnx", "python", "torch", "transformers"} <= {each.name for each in working if each.available}
    assert (broken.name, broken.available) == ("a-broken", False)
    assert reason in broken.reason


def test_an_alias_is_resolved_and_impl_settles_a_dispute(folder):
    files = {"model.pt": b"0", "handler.py": "class Model: ..."}
    path, catalog = folder(files), Catalog()
    with pytest.raises(BundleError, match="python and torch"):
        catalog.identify(path, files, "", {})
    assert catalog.identify(path, files, "pytorch", {}) == ("torch", ())


@pytest.mark.parametrize("extra", ["64.tflite", "saved_model.pb", "tf_model.h5", "model.rknn"])
@pytest.mark.parametrize(
    ("files", "impl"), [({"model.pt": b"0"}, "torch"), ({"handler.py": "class Model: ..."}, "python")]
)
def test_a_converted_copy_beside_a_model_starts_no_dispute(folder, files, impl, extra):
    files = files | {extra: b"0"}
    assert Catalog().identify(folder(files), files, "", {}) == (impl, ())


def test_an_unknown_device_is_named():
    with pytest.raises(BundleError, match='unknown device "tpu"'):
        Catalog().device("tpu")
