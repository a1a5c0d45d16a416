"""A long benchmark must not fail at its end, while it writes its results."""

import pytest

from benchmarks.peers.__main__ import WORKLOADS
from benchmarks.peers.chart import chart
from benchmarks.peers.table import table
from benchmarks.peers.workload import Result


@pytest.mark.parametrize("name", WORKLOADS)
def test_every_workload_has_a_table_and_its_speeds_a_chart(name):
    workload = WORKLOADS[name]
    figures = {measure.label: 12.5 for measure in workload.measures}
    results = [Result(contender.name, contender.settings, [figures]) for contender in workload.contenders]
    assert "| 12.5 |" in table(workload, results)
    has_speeds = any(measure.is_speed for measure in workload.measures)
    assert (">12.5<" in chart([(workload, results)], "caption")) == has_speeds
