import argparse
import importlib
import sys
import types
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch

from backends.errors import BundleError

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit:DeprecationWarning", "ignore:Converting a tensor")

STRUCTURE = """
import torch

def build_structure():
    return torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Dropout(), torch.nn.Linear(4, 2))
"""
X = [[1, 2, 3], [0.5, 0, -1]]


@pytest.fixture
def net():
    scope = {}
    exec(STRUCTURE, scope)
    return scope["build_structure"]().eval()


def assert_same(model, net):
    answers = model.batch([X, X[:1]])
    expected = net(torch.tensor(X)).detach().numpy()
    np.testing.assert_allclose(answers[0]["output"], expected, atol=1e-6)
    np.testing.assert_allclose(answers[1]["output"], expected[:1], atol=1e-6)


def export(net, file):
    shapes = ({0: torch.export.Dim("batch")},)
    torch.export.save(torch.export.export(net, (torch.ones(2, 3),), dynamic_shapes=shapes), file)


def rewrite(file, change):
    with zipfile.ZipFile(file) as archive:
        contents = {name: archive.read(name) for name in archive.namelist()}
    changed = {name: change(name, content) for name, content in contents.items()}
    assert changed != contents
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in changed.items():
            archive.writestr(name, content)


def as_if_saved_on_a_gpu(name, content):
    if name.endswith(".json"):
        return content.replace(b'"type": "cpu", "index": null', b'"type": "cuda", "index": 0')
    return content.replace(b"X\3\0\0\0cpu", b"X\6\0\0\0cuda:0") if name.endswith(".pkl") else content


SAVERS = {
    "model.pt2": export,
    "scripted.pt": lambda net, file: torch.jit.script(net).save(file),
    "traced.pt": lambda net, file: torch.jit.trace(net, torch.ones(2, 3), check_trace=False).save(file),
    "weights.pth": lambda net, file: torch.save(net.state_dict(), file),
    "weights.safetensors": lambda net, file: safetensors.torch.save_file(net.state_dict(), file),
}


@pytest.mark.parametrize("file", SAVERS)
def test_each_form_gives_torchs_own_answer(load, folder, net, file):
    path = folder({"model.py": STRUCTURE} if file.startswith("weights") else {"notes": ""})
    SAVERS[file](net, path / file)
    model = load(path)
    assert_same(model, net)
    assert "shape" in model.refusal([[1, 2]])


@pytest.mark.parametrize("file", ["model.pt2", "scripted.pt", "weights.pth"])
def test_files_that_name_a_gpu_load_on_the_cpu(load, folder, net, file):
    path = folder({"model.py": STRUCTURE})
    SAVERS[file](net, path / file)
    rewrite(path / file, as_if_saved_on_a_gpu)
    assert_same(load(path), net)


def test_a_pickled_module_loads_only_when_allowed(load, folder, net):
    path = folder({"notes": ""})
    torch.save(net, path / "model.pt")
    with pytest.raises(BundleError, match="allow_pickle"):
        load(path)
    assert_same(load(path, allow_pickle=True), net)


def prefixed(prefix, weights):
    return {prefix + name: value for name, value in weights.items()}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda weights: {
            "epoch": 3,
            "best": np.float64(1),
            "args": argparse.Namespace(a=1),
            "state_dict": weights,
        },
        lambda weights: prefixed("module.", weights),
        lambda weights: {
            "model": prefixed("_orig_mod.module.", weights),
            "optimizer": {"state": {0: {"m": torch.ones(1)}}},
        },
        lambda weights: {"state_dict": prefixed("model.", weights) | {"loss.weight": torch.ones(2)}},
    ],
    ids=["wrapper", "data-parallel", "compiled", "lightning"],
)
def test_a_training_checkpoint_loads(load, folder, net, wrap):
    path = folder({"model.py": STRUCTURE})
    torch.save(wrap(net.state_dict()), path / "last.pth")
    assert_same(load(path), net)


def test_two_sets_of_weights_need_a_choice(load, folder, net):
    path = folder({"model.py": STRUCTURE})
    others = {name: value + 1 for name, value in net.state_dict().items()}
    torch.save({"model": others, "ema": net.state_dict()}, path / "last.pth")
    with pytest.raises(BundleError, match='"model", "ema"'):
        load(path)
    assert_same(load(path, weights_key="ema"), net)


def test_weights_that_differ_are_listed_or_if_allowed_reported(load, folder, net, capsys):
    path = folder({"model.py": STRUCTURE})
    weights = net.state_dict() | {"2.weight": torch.ones(5, 4), "3.weight": torch.ones(1)}
    del weights["2.bias"]
    torch.save(weights, path / "last.pth")
    differences = [
        '"2.weight" has shape [5, 4], not [2, 4]',
        '"2.bias" is missing',
        '"3.weight" is not in the model',
    ]
    with pytest.raises(BundleError) as refusal:
        load(path)
    assert "; ".join(differences) in str(refusal.value)
    assert np.shape(load(path, partial_weights=True)(X)["output"]) == (2, 2)
    assert capsys.readouterr().err.splitlines() == [f"partial_weights: {each}" for each in differences]


def test_weights_alone_ask_for_a_structure(load, folder, net):
    path = folder({"notes": ""})
    torch.save(net.state_dict(), path / "model.pth")
    with pytest.raises(BundleError, match="build_structure"):
        load(path)


class Several(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(4, 2, dtype=torch.bfloat16)

    def forward(self, ids, *, scale):
        return {"vectors": self.table(ids) * scale, "ids": ids}


@pytest.mark.parametrize("form", ["exported", "pickled"])
def test_several_named_inputs_and_outputs(load, folder, form):
    path, net = folder({"notes": ""}), Several()
    ids, scale = torch.tensor([1, 3]), torch.tensor([2.0], dtype=torch.bfloat16)
    if form == "exported":
        torch.export.save(torch.export.export(net, (ids,), {"scale": scale}), path / "model.pt2")
    else:
        torch.save(net, path / "model.pt")
    model = load(path, allow_pickle=True)
    answer = model({"scale": [2.0], "ids": [1, 3]})
    assert np.float32(answer.pop("vectors")).tolist() == net(ids, scale=scale)["vectors"].tolist()
    assert answer == {"ids": [1, 3]}
    assert "several inputs" in model.refusal([1, 3])


def test_a_missing_library_names_its_extra(load, folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(BundleError, match=r"pip install 'modelbay\[cpu\]'"):
        load(folder({"model.pt2": b"0"}))


@pytest.mark.parametrize("file", ["model.pt2", "traced.pt"])
@pytest.mark.parametrize("layer", [torch.nn.Dropout(), torch.nn.BatchNorm1d(3)], ids=["dropout", "norm"])
def test_a_graph_saved_in_training_mode_is_refused(load, folder, file, layer):
    path = folder({"notes": ""})
    SAVERS[file](torch.nn.Sequential(layer).train(), path / file)
    with pytest.raises(BundleError, match=r"model\.eval\(\)"):
        load(path)
    assert np.shape(load(path, allow_training_mode=True)(X)["output"]) == (2, 3)
    SAVERS[file](torch.nn.Sequential(layer).eval(), path / file)
    assert_same(load(path), layer)


def test_a_script_saved_in_training_mode_is_put_in_eval_mode(load, folder, net):
    path = folder({"notes": ""})
    torch.jit.script(net.train()).save(path / "model.pt")
    assert_same(load(path), net.eval())


@pytest.mark.parametrize("file", ["model.pt2", "traced.pt", "pickled.pt"])
def test_a_final_softmax_is_not_applied_again(load, folder, net, file):
    path, net = folder({"notes": ""}), net.append(torch.nn.Softmax(1))
    SAVERS.get(file, torch.save)(net, path / file)
    best = load(path, labels=("a", "b"), allow_pickle=True)(X[:1])[0]
    assert best["score"] == pytest.approx(net(torch.tensor(X))[0].max().item())


def test_a_class_of_the_training_script_is_found_in_model_py(load, folder, monkeypatch):
    code = "import torch\nclass Net(torch.nn.Linear): ..."
    path, script = folder({"notes": ""}), types.ModuleType("__main__")
    exec(code, vars(script))
    net = script.Net(3, 2)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "__main__", script)
        torch.save(net, path / "model.pt")
    with pytest.raises(BundleError, match="needs the class Net"):
        load(path, allow_pickle=True)
    (path / "model.py").write_text(code)
    importlib.invalidate_caches()
    assert_same(load(path, allow_pickle=True), net)


def test_an_empty_sequence_is_the_callers_fault(load, folder):
    path = folder({"notes": ""})
    torch.save(
        torch.nn.Sequential(torch.nn.Embedding(3, 2), torch.nn.GRU(2, 2, batch_first=True)), path / "model.pt"
    )
    assert "cannot take this input" in load(path, allow_pickle=True).refusal([[]])


def test_without_torch_jit_only_torchscript_is_refused(load, folder, net, monkeypatch):
    """This simulates torch 2.16, whose torch.jit has only decorators that do nothing."""
    paths = {file: folder({"model.py": STRUCTURE}) for file in ("scripted.pt", "model.pt2", "weights.pth")}
    for file, path in paths.items():
        SAVERS[file](net, path / file)
    jit = torch.jit

    class Remains:
        def __getattr__(self, name):
            is_ours = sys._getframe(1).f_globals["__name__"].startswith("backends")  # torch still uses it.
            if is_ours and name not in ("is_scripting", "is_tracing"):
                raise AttributeError(name)
            return getattr(jit, name)

    monkeypatch.setattr(torch, "jit", Remains())
    with pytest.raises(BundleError, match=r"is TorchScript.*torch\.export\.save.*torch<2\.16"):
        load(paths.pop("scripted.pt"))
    for path in paths.values():
        assert_same(load(path), net)


def test_a_weight_is_not_taken_as_tied_to_a_part_of_itself(load, folder):
    structure = """
        import torch

        def build_structure():
            model = torch.nn.Linear(3, 2, bias=False)
            model.register_buffer("first_row", model.weight.data[0])
            return model
    """
    path = folder({"model.py": structure})
    torch.save({"first_row": torch.ones(3)}, path / "weights.pth")
    with pytest.raises(BundleError, match='"weight" is missing'):
        load(path)


@pytest.mark.parametrize("fixed", [False, True])
def test_layers_that_no_checkpoint_holds_must_not_be_random(load, folder, fixed):
    structure = f"""
        import torch

        class Net(torch.nn.Linear):
            def __init__(self):
                super().__init__(3, 2)
                self.heads = [torch.nn.Linear(2, 1, bias=False)]
                self.for_training = [torch.nn.Linear(2, 1)]
                if {fixed}:
                    torch.nn.init.ones_(self.heads[0].weight)

            def forward(self, x):
                return self.heads[0](super().forward(x))

        build_structure = Net
    """
    path = folder({"model.py": structure})
    torch.save({"weight": torch.ones(2, 3), "bias": torch.zeros(2)}, path / "weights.pth")
    if fixed:
        assert load(path)(X[:1]) == {"output": [[12]]}
    else:
        with pytest.raises(BundleError, match=r'"heads\.0\.weight".*ModuleList'):
            load(path)
