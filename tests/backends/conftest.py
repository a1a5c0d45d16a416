"""Models loaded in the test's own process, which saves importing torch for each."""

import functools
import json
import sys

import msgspec
import pytest

from backends.execution import factory
from backends.execution.stepper import Stepper
from backends.messages import Assignment, Call, Distro, Item
from backends.plugins.catalog import Catalog
from backends.plugins.context import apply_distro


class Loaded:
    def __init__(self, path, scratch, task, labels, options, pinned, catalog=None, **placing):
        catalog = catalog or Catalog()
        files = tuple(sorted(str(each.relative_to(path)) for each in path.rglob("*") if each.is_file()))
        self.impl, named = catalog.identify(path, files, options.pop("impl", ""), options)
        assignment = Assignment(
            str(path), files, self.impl, task, labels or named, (), json.dumps(options).encode(), b"[]", None,
            Distro(), Distro(), "cpu", 1, 0, json.dumps(pinned).encode(),
        )  # fmt: skip
        assignment = msgspec.structs.replace(assignment, **placing)
        self.pipeline = factory.build(
            assignment, catalog, scratch, lambda placed: setattr(self, "placed", placed)
        )

    @functools.cached_property
    def stepper(self):
        return Stepper(self.pipeline)

    def tune(self, threshold=None, mapping=None):
        apply_distro(self.pipeline.context, threshold, mapping)

    def outcomes(self, items, **parameters):
        def item(value):
            return Item(value, False) if isinstance(value, bytes) else Item(json.dumps(value).encode(), True)

        calls = [
            Call(n, "test", item(value), json.dumps(parameters).encode()) for n, value in enumerate(items)
        ]
        return sorted((each for part in self.pipeline.run(calls) for each in part), key=lambda each: each.id)

    def batch(self, items, **parameters):
        outcomes = self.outcomes(items, **parameters)
        assert [each.error for each in outcomes] == [None] * len(items)
        return [json.loads(each.output) for each in outcomes]

    def __call__(self, item, **parameters):
        return self.batch([item], **parameters)[0]

    def refusal(self, item, **parameters):
        [outcome] = self.outcomes([item], **parameters)
        assert outcome.callers_fault, outcome
        return outcome.error


@pytest.fixture
def load(tmp_path, monkeypatch):
    def forget_bundle_code():
        for name in ("handler", "model"):
            sys.modules.pop(name, None)

    def load_folder(path, task=None, labels=(), pinned=None, worker=None, **options):
        forget_bundle_code()
        return Loaded(path, tmp_path, task, labels, options, pinned or {}, **(worker or {}))

    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield load_folder
    forget_bundle_code()
