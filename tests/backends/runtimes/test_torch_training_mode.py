"""Graphs that were saved in training mode, where that does not show as a dropout at their top level."""

import pytest
import torch

from backends.errors import BundleError

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:.*torch.jit:DeprecationWarning", "ignore::torch.jit.TracerWarning"),
]

X = torch.arange(24.0).reshape(1, 2, 3, 4) / 24


class FrozenBody(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout())

    def forward(self, x):
        with torch.no_grad():
            features = self.body(x)
        return features + 1


class Attention(torch.nn.Module):
    def forward(self, x):
        rate = 0.5 if self.training else 0.0
        return torch.nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=rate)


def exported(net, file):
    torch.export.save(torch.export.export(net, (X,)), file.with_suffix(".pt2"))


def traced(net, file):
    torch.jit.trace(net, X, check_trace=False).save(file.with_suffix(".pt"))


@pytest.mark.parametrize(
    ("kind", "save"), [(FrozenBody, exported), (Attention, exported), (Attention, traced)]
)
def test_dropout_in_a_subgraph_or_in_attention_is_refused(load, folder, kind, save):
    net, path = kind(), folder({"notes.md": ""})
    save(net.train(), path / "model")
    with pytest.raises(BundleError, match="saved in training mode"):
        load(path)
    varying = load(path, allow_training_mode=True)
    assert len({str(varying(X.tolist())) for _ in range(5)}) > 1

    save(net.eval(), path / "model")
    torch.testing.assert_close(torch.tensor(load(path)(X.tolist())["output"]), net(X))


def test_a_script_that_chooses_its_dropout_by_the_mode_is_served(load, folder):
    net, path = Attention(), folder({"notes.md": ""})
    torch.jit.script(net.train()).save(path / "model.pt")
    torch.testing.assert_close(torch.tensor(load(path)(X.tolist())["output"]), net.eval()(X))
