"""Whatever a torch model's `forward` takes, a request can give; and whatever it returns, an answer holds."""

import dataclasses
import enum
import types
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import Tensor

from backends.errors import BundleError
from backends.messages import Call, Item
from backends.tensors import binary

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit:DeprecationWarning")

X = torch.tensor([[0.25, 0.75], [3.0, -1.0]])


@pytest.fixture
def serve(load, folder):
    def save_and_load(net, form, sample=(X,), files=None, **more):
        path = folder(files or {"notes": ""})
        if form == "exported":
            torch.export.save(torch.export.export(net, sample), path / "model.pt2")
        elif form == "scripted":
            torch.jit.script(net).save(path / "model.pt")
        elif form == "traced":
            torch.jit.trace(net, sample).save(path / "model.pt")
        else:
            torch.save(net, path / "model.pt")
        return load(path, allow_pickle=True, **more)

    return save_and_load


def on_v2(model, **arrays):
    """The outputs' bytes by name, for named tensors."""
    tensors, content = binary.pack(arrays, ())
    [[outcome]] = model.pipeline.run([Call(0, "test", Item(content, False, tensors), b"{}", outputs=())])
    assert outcome.error is None
    outputs = binary.unpack(Item(outcome.output, False, outcome.tensors))
    return {name: array.tolist() for name, array in outputs.items()}


class Containers(torch.nn.Module):
    def forward(self, xs: list[Tensor], pair: tuple[Tensor, int], named: dict[str, Tensor]):
        return torch.cat(xs) * pair[1] + pair[0] + named["shift"]


class Scalars(torch.nn.Module):
    def forward(
        self,
        x: Tensor,
        k: int,
        bias: Tensor | None,
        sizes: list[int] | None = None,
        scale: float = 2.0,
        flip: bool = False,
        mode: str = "top",
    ):
        y = x.topk(k, largest=mode == "top").values * scale
        y = y if bias is None else y + bias
        y = y if sizes is None else y.reshape(sizes)
        return -y if flip else y


@pytest.mark.parametrize("form", ["scripted", "pickled", "exported"])
def test_lists_tuples_and_dicts_keep_their_structure(serve, form):
    arguments = ([torch.tensor([1.0, 2]), torch.tensor([3.0])], (torch.ones(3), 2), {"shift": torch.ones(1)})
    model = serve(Containers(), form, arguments)
    item = {"xs": [[1, 2], [3]], "pair": [[1, 1, 1], 2], "named": {"shift": [1]}}
    assert model(item) == {"output": Containers()(*arguments).tolist()}
    assert 'input "pair" takes a list of 2 values, not 1' in model.refusal(item | {"pair": [[1]]})
    assert 'input "named" takes an object' in model.refusal(item | {"named": 1})
    if form == "exported":
        assert "fixed at 2" in model.refusal(item | {"pair": [[1, 1, 1], 3]})
        assert model({"xs_0": [1, 2], "xs_1": [3], "pair_0": [1, 1, 1], "named_shift": [1]}) == model(item)
    else:
        texts = {name: np.array([str(value).replace("'", '"')], object) for name, value in item.items()}
        assert on_v2(model, **texts) == model(item)


@pytest.mark.parametrize("form", ["scripted", "pickled"])
def test_scalars_optional_values_and_defaults(serve, form):
    net, model, x = Scalars(), serve(Scalars(), form), X.tolist()
    assert model({"x": x, "k": 1})["output"] == net(X, 1, None).tolist()
    more = {"sizes": [4], "scale": 3, "flip": True, "mode": "bottom"}
    expected = {"output": net(X, 2, torch.ones(1), **more).tolist()}
    assert model({"x": x, "k": 2, "bias": [1], **more}) == expected
    arrays = {name: np.array(value, ndmin=1) for name, value in more.items()}
    assert on_v2(model, x=X.numpy(), k=np.array(2), bias=np.ones(1), **arrays) == expected
    assert model({"x": x, "k": 1, "bias": None, "sizes": None}) == model({"x": x, "k": 1})
    assert 'input "k" takes whole numbers' in model.refusal({"x": x, "k": 1.5})
    assert 'input "mode" takes text' in model.refusal({"x": x, "k": 1, "mode": 1})
    dtypes = [spec.dtype for spec in model.pipeline.runner.inputs]
    assert dtypes == ["float32", "int64", "float32", "int64", "float64", "bool", "string"]


class Untyped(torch.nn.Module):
    def forward(self, xs, named, k=1, mode="sum", size=(1, -1)):
        y = (torch.cat(xs) + named["shift"]).topk(k).values.reshape(size)
        return y.sum() if mode == "sum" else y


def test_arguments_without_types_take_what_the_model_needs(serve):
    model, item = serve(Untyped(), "pickled"), {"named": {"shift": 1}, "k": 2}
    assert model(item | {"xs": [[1, 2], [3]]}) == {"output": 7}
    assert model(item | {"xs": [[1, 2], [3, 4]], "mode": "all", "size": [2, 1]}) == {"output": [[5], [4]]}
    assert "not all numbers" in model.refusal(item | {"xs": ["a"]})


class Indexing(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 2)

    def forward(self, x, rows, mask):
        return self.layer(x)[rows].masked_fill(mask, 0)


class Mixed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.layer = torch.nn.Embedding(3, 2), torch.nn.Linear(2, 2)

    def forward(self, input_ids, attention_mask, features):
        return self.table(input_ids) * attention_mask[..., None] + self.layer(features)


@pytest.mark.parametrize("form", ["scripted", "pickled"])
def test_whole_numbers_are_indices_masks_or_floats_as_the_model_needs(serve, form):
    net, x = Indexing(), torch.tensor([[1.0, 2], [3, 4]])
    answer = serve(net, form)({"x": [[1, 2], [3, 4]], "rows": [1], "mask": [True, False]})
    assert answer["output"] == pytest.approx(
        net(x, torch.tensor([1]), torch.tensor([True, False])).detach().numpy()
    )
    net = Mixed()
    model = serve(net, form)
    answer = model({"input_ids": [[0, 2]], "features": [[1, 2]]})
    assert model({"input_ids": [[0.0, 2.0]], "features": [[1, 2]]}) == answer
    expected = net(torch.tensor([[0, 2]]), torch.ones(1, 2), x[:1]).detach().numpy()
    assert answer["output"] == pytest.approx(expected)


class Attending(torch.nn.Module):
    """Attention takes a mask of floats too, but adds it to its scores."""

    def __init__(self):
        super().__init__()
        self.attention = torch.nn.MultiheadAttention(2, 1)

    def forward(self, x, mask=None, typed: torch.BoolTensor | None = None):
        return self.attention(x, x, x, key_padding_mask=typed if mask is None else mask)[0]


@pytest.mark.parametrize("mask", [{"mask": [False, True]}, {"typed": [False, True]}, {"typed": [0, 1]}])
def test_a_mask_of_booleans_stays_one(serve, mask):
    net = Attending()
    expected = net(X, torch.tensor([False, True])).detach().numpy()
    assert serve(net, "pickled")({"x": X.tolist(), **mask})["output"] == pytest.approx(expected, abs=1e-6)


class OneOrSeveral(torch.nn.Module):
    def forward(self, x: list[Tensor] | Tensor):
        return torch.cat(x) if isinstance(x, list) else x


def test_even_rows_are_a_tensor_where_a_list_would_do_too(serve):
    model = serve(OneOrSeveral(), "pickled")
    assert model(X.tolist())["output"] == X.tolist()
    assert model([[1, 2], [3]])["output"] == [1, 2, 3]


class Loose(torch.nn.Module):
    def forward(self, a: list, b: list[list[float]], c: list[float], d: tuple[int, int], e: float = 1.0):
        return torch.relu(a) + b.T + c @ d * e


def test_an_argument_that_is_annotated_as_numbers_may_be_a_tensor(serve):
    model, item = serve(Loose(), "pickled"), dict.fromkeys("abcde", X.tolist())
    assert model(item)["output"] == Loose()(X, X, X, X, X).tolist()
    assert "takes one value" in model.refusal(item | {"e": [1, 2, 3]})


class Side(enum.Enum):
    LEFT = "left"
    RIGHT = "right"


class Span(NamedTuple):
    start: int
    stop: int = 2


@dataclasses.dataclass
class Batch:
    x: Tensor
    span: Span


class Records(torch.nn.Module):
    def forward(self, batch: Batch, side: Side, weights: dict[int, float], fill: float | Tensor = 0.0):
        y = batch.x[batch.span.start : batch.span.stop] * weights[7] + fill
        return y if side is Side.LEFT else -y


def test_records_enums_and_unions(serve):
    model = serve(Records(), "pickled")
    item = {"batch": {"x": [1, 2, 3], "span": [1]}, "side": "right", "weights": {"7": 2}}
    assert model(item) == {"output": [-4]}
    assert model(item | {"fill": [1, 2], "side": "left"}) == {"output": [5, 6]}
    assert "one of: left, right" in model.refusal(item | {"side": "up"})
    assert 'input "batch.span" is missing' in model.refusal(item | {"batch": {"x": [1]}})


class Source(torch.nn.Module):
    def forward(self):
        return torch.arange(2)


class Open(torch.nn.Module):
    def forward(self, *xs, **more):
        return sum(xs) * more.get("by", 1)


@pytest.mark.parametrize("form", ["scripted", "pickled", "exported"])
def test_a_model_may_have_no_inputs(serve, form):
    model = serve(Source(), form, ())
    assert model({}) == {"output": [0, 1]}
    assert [(spec.name, spec.dtype) for spec in model.pipeline.runner.outputs] == [("output", "int64")]


def test_a_forward_that_names_no_arguments_takes_any(serve):
    model = serve(Open(), "pickled")
    assert model([1]) == {"output": [1]}
    assert model({"input": [1], "input_1": [2], "by": 2}) == {"output": [6]}


class Calling(torch.nn.Module):
    def forward(self, x, function: Callable):
        return function(x)


class Placing(torch.nn.Module):
    def forward(self, x, device: torch.device):
        return x.to(device)


@pytest.mark.parametrize(
    ("net", "form", "cause"),
    [
        (Calling(), "pickled", '"function" of forward has the type Callable'),
        (Placing(), "scripted", '"device" of forward has the type Device'),
        (torch.nn.ModuleDict(), "pickled", "no `forward`"),
    ],
)
def test_what_no_request_could_call_is_refused_at_load(serve, net, form, cause):
    with pytest.raises(BundleError, match=cause):
        serve(net, form)


class Results(torch.nn.Module):
    def forward(self, x):
        state = types.SimpleNamespace(mean=x.mean(), device=x.device)
        return {"word": "é", "count": 2, "sparse": x.to_sparse(), "wave": x * 1j, "state": state, "no": None}


def test_results_that_are_no_dense_real_tensors(serve):
    model = serve(Results(), "pickled")
    expected = {"word": "é", "count": 2, "sparse": [1, 3], "wave": [[0, 1], [0, 3]], "state.mean": 2}
    assert model([1, 3]) == expected
    assert on_v2(model, x=np.float32([1, 3])) == expected | {"word": "é".encode()}


class Ending(torch.nn.Module):
    def __init__(self, ending: str):
        super().__init__()
        self.ending = ending
        self.groups = torch.nn.Buffer(torch.tensor([[0.5, 0.5], [0.0, 1.0]]))

    def forward(self, x):
        if self.ending == "softmax":
            return x.softmax(1)[:, None].squeeze(1).float()
        if self.ending == "averaged":
            return (x.softmax(1) + (2 * x).softmax(1)) / 2
        if self.ending == "stacked":
            return torch.stack([x.softmax(1), (2 * x).softmax(1)]).mean(0)
        if self.ending == "spelt-out":
            powers = (x - x.amax(1, keepdim=True)).exp()
            return powers / powers.sum(1, keepdim=True)
        if self.ending == "from-logarithms":
            return x.log_softmax(1).exp()
        if self.ending == "both-sides":
            chance = 1 / (1 + torch.exp(-x[:, :1]))
            return torch.cat([1 - chance, chance], 1)
        if self.ending == "without-gradients":
            with torch.no_grad():
                return x.clone().sigmoid_()
        if self.ending == "summed":
            return torch.stack([x.softmax(1), (2 * x).softmax(1)]).sum(0) / 2
        if self.ending == "geometric-mean":
            return (x.sigmoid().pow(2) * x.softmax(1)).sqrt()
        if self.ending == "normalised":
            return torch.nn.functional.normalize(x.exp(), p=1.0)
        if self.ending == "clamped":
            return (x / 5 + 0.5).clamp(0, 1)
        if self.ending == "grouped":
            return x.softmax(1) @ self.groups
        if self.ending == "logits-unit-length":
            return torch.nn.functional.normalize(x)
        if self.ending == "logits-clamped":
            return x.clamp(-2, 2)
        if self.ending == "logits-gated":
            return x * x.sigmoid()
        if self.ending == "logits-scaled":
            return x.sigmoid() * 10 - 5
        if self.ending == "logits-logarithms":
            return x.log_softmax(1)
        return x + 0


ENDINGS = [
    "softmax",
    "averaged",
    "stacked",
    "spelt-out",
    "from-logarithms",
    "both-sides",
    "without-gradients",
]
ENDINGS += ["summed", "geometric-mean", "normalised", "clamped", "grouped"]
ENDINGS += [
    "logits-unit-length",
    "logits-clamped",
    "logits-gated",
    "logits-scaled",
    "logits-logarithms",
    "logits",
]


def scores(answer):
    return [entry["score"] for entry in sorted(answer, key=lambda entry: entry["label"])]


@pytest.mark.parametrize("form", ["exported", "traced", "pickled"])
def test_only_logits_get_a_softmax(serve, form):
    wrong = []
    for ending in ENDINGS:
        net = Ending(ending)
        model = serve(net, form, (X[:1],), labels=("a", "b"))
        expected = net(X).softmax(1) if ending.startswith("logits") else net(X)
        if not np.allclose([scores(model([row])) for row in X.tolist()], expected, atol=1e-6):
            wrong.append(ending)
    assert wrong == []


class Switched(torch.nn.Module):
    def forward(self, x, raw: bool = False):
        return x.argmax(1), x if raw else x.softmax(1)


@pytest.mark.parametrize("form", ["scripted", "pickled"])
def test_an_argument_may_choose_between_logits_and_probabilities(serve, form):
    model = serve(Switched(), form, labels=("a", "b"))
    answers = model.batch([{"x": X[:1].tolist(), "raw": raw} for raw in (True, False, True, False)])
    assert np.array([*map(scores, answers)]) == pytest.approx(X[:1].softmax(1).expand(4, 2).numpy())
