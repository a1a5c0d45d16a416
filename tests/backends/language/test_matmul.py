"""The faster matrix products of the torch engine."""

import pytest
import torch
import transformers

from backends.language.generation.torch_engine import matmul


@pytest.mark.parametrize("threads", [1, 2, 4])
@pytest.mark.parametrize("shape", [(5,), (1, 1, 5), (1, 16, 5), (2, 3, 5), (200, 5), (1, 0, 5)])
def test_a_layer_gives_the_same_in_shards(threads, shape):
    values = torch.randn(shape)
    for layer in (torch.nn.Linear(5, 6), torch.nn.Linear(5, 37, bias=False), transformers.Conv1D(8, 5)):
        with torch.no_grad():
            torch.testing.assert_close(matmul.ShardedMatmul(layer, threads)(values), layer(values))


def test_shards_are_used_only_for_float32_and_for_the_row_counts_at_which_they_are_faster(monkeypatch):
    def seconds(forwards, inputs):
        if isinstance(forwards[0], matmul.ShardedMatmul):
            return 1 if len(inputs[0]) == 1 else 2
        return 2

    monkeypatch.setattr(matmul, "_seconds", seconds)
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2, dtype=torch.bfloat16))
    matmul.speed_up(model, 2)
    assert model[0].forward.is_faster == [True, False, False]
    assert not isinstance(model[1].forward, matmul.ShardedMatmul)
