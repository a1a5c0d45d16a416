"""Pipelines around runners that a test writes, without a bundle."""

import json
from pathlib import Path
from types import SimpleNamespace

import msgspec

from backends.devices.cpu import Cpu
from backends.execution.memory import MemoryManager
from backends.execution.pipeline import Pipeline
from backends.messages import Call, Item, Outcome
from backends.plugins.context import Context
from backends.plugins.runner import Runner


class Calling(Runner):
    """Calls a function for each item."""

    def __init__(self, function):
        self._function = function

    def predict(self, items, contexts):
        return [*map(self._function, items, contexts)]


def pipeline_of(runner, **hooks):
    handler = SimpleNamespace(**hooks) if hooks else None
    return Pipeline(runner, handler, Context(path=Path(), scratch=Path()), MemoryManager(Cpu()))


def calls_of(items, **more):
    return [
        Call(n, "test", Item(json.dumps(item).encode(), True), b"{}", **more) for n, item in enumerate(items)
    ]


def as_received(value, kind):
    return msgspec.msgpack.decode(msgspec.msgpack.encode(value), type=kind)


def run(pipeline, items, **more):
    """The outcomes in order, as the server gets them."""
    outcomes = [each for part in pipeline.run(calls_of(items, **more)) for each in part]
    return sorted(as_received(outcomes, list[Outcome]), key=lambda each: each.id)
