"""The plugin that provides the built-in metrics."""

from backends.metrics.labels import F1, Accuracy
from backends.metrics.numbers import MeanAbsoluteError
from backends.metrics.words import WordErrorRate
from backends.plugins.hookspecs import hookimpl
from backends.plugins.metric import Metric


@hookimpl
def modelbay_metrics() -> list[Metric]:
    return [Accuracy(), F1(), MeanAbsoluteError(), WordErrorRate()]
