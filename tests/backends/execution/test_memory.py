"""Running out of memory, in each stage of a batch and in a stream."""

import json

import pytest
import torch

from backends.errors import InputError, is_out_of_memory
from backends.language.generation.torch_engine.decoders import PackedDecoder
from backends.messages import Call, Item
from tests.backends.language_models import causal

# Each item takes its size out of a room of 10, in the stage that the options name.
HANDLER = """
    import weakref

    class Block:
        live = weakref.WeakSet()

        def __init__(self, size, stage, context):
            self.size = size if context.options["stage"] == stage else 0
            if self.size + sum(each.size for each in Block.live) > 10:
                raise MemoryError
            Block.live.add(self)

    def preprocess(size, context):
        return size, Block(size, "preprocess", context)

    class Model:
        def predict(self, items, contexts):
            blocks = [Block(size, "predict", contexts[0]) for size, _ in items]
            return [self.alone(size, contexts[0]) for size, _ in items]

        def alone(self, size, context):
            try:
                return size, Block(size, "in place", context)
            except MemoryError as error:
                return error

    def postprocess(output, context):
        context.passby["kept"] = Block(output[0], "postprocess", context)
        return output[0]
"""


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["preprocess", "predict", "in place", "postprocess"])
def test_only_an_item_that_does_not_fit_alone_fails(load, folder, stage):
    outcomes = load(folder({"handler.py": HANDLER}), stage=stage).outcomes([6, 7, 11, 10, 3, 2])
    assert [each.out_of_memory or json.loads(each.output) for each in outcomes] == [6, 7, True, 10, 3, 2]


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (torch.OutOfMemoryError("Tried to allocate 2 GiB"), True),
        (RuntimeError("CUDA error: out of memory"), True),
        (RuntimeError("HIP out of memory."), True),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"), True),
        (RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"), True),
        (RuntimeError("CUBLAS failure 3: the resource allocation failed ; GPU=0"), True),
        (RuntimeError("CUDA failure 2: cudaErrorMemoryAllocation"), True),
        (RuntimeError("rocBLAS error: rocblas_status_memory_error"), True),
        (RuntimeError("miopenStatusAllocFailed"), True),
        (RuntimeError("Available memory of 0 is smaller than requested bytes of 256"), True),
        (RuntimeError("CUDA error: device-side assert triggered"), False),
        (InputError('unknown input "out of memory"'), False),
        (KeyError("out of memory"), False),
    ],
)
def test_errors_that_mean_out_of_memory(error, expected):
    assert is_out_of_memory(error) == expected


def test_torchs_own_failure_on_the_cpu_is_not_blamed_on_the_inputs_shape(load, folder):
    code = """
        import torch

        class Greedy(torch.nn.Linear):
            def forward(self, x):
                return torch.empty(1 << 58) if x.sum() else x

        def build_structure():
            return Greedy(1, 1)
    """
    path = folder({"model.py": code})
    torch.save(torch.nn.Linear(1, 1).state_dict(), path / "model.pt")
    small, large = load(path).outcomes([[0], [1]])
    assert (small.error, large.out_of_memory, large.callers_fault) == (None, True, False)


def test_generations_that_do_not_fit_together_take_turns(load, tmp_path, monkeypatch):
    causal(tmp_path / "m")
    model = load(tmp_path / "m")
    lengths = [20, 30, 25, 100, 5]
    settings = [{"max_tokens": each, "temperature": 0, "logit_bias": {"0": -100}} for each in lengths]
    expected = [model("a", **each)["text"] for each in settings]
    together, memories = PackedDecoder._forward, []

    def within_room(self, chunks, *others):
        running = {chunk.cache for chunk in chunks}
        open_now = [job.item for job in memories if job.item.cache.tokens or job.item.cache in running]
        if sum(each.cache.max_length for each in open_now) > 60:
            raise torch.OutOfMemoryError("no room for the cache")
        return together(self, chunks, *others)

    def accept(calls, accept=model.pipeline.accept):
        jobs, refused = accept(calls)
        memories.extend(jobs)
        return jobs, refused

    monkeypatch.setattr(PackedDecoder, "_forward", within_room)
    monkeypatch.setattr(model.pipeline, "accept", accept)
    calls = [
        Call(n, "test", Item(b'"a"', True), json.dumps(each).encode(), True)
        for n, each in enumerate(settings)
    ]
    texts, ends = dict.fromkeys(range(5), ""), {}
    for step in range(200):
        for outcome in model.stepper.step([] if step else calls, []):
            if outcome.partial:
                texts[outcome.id] += json.loads(outcome.output)["text"]
            else:
                assert ends.setdefault(outcome.id, outcome) is outcome
    assert [ends[n].out_of_memory for n in range(5)] == [False, False, False, True, False]
    assert [*texts.values()] == [*expected[:3], "", expected[4]]
