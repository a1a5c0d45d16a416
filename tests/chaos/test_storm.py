import pytest

from tests.chaos.storm import Storm

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


def test_sixteen_clients_notice_no_fault(launch, dice, scale, tmp_path):
    storm = Storm(launch(), dice, tmp_path)
    storm.run(requests=scale(2000, 100_000), faults=scale(20, 100))
    print(f"\n{sum(storm.answered):,} requests, {storm.faults.total()} faults: ", end="")
    print(f"{len(storm.wrong)} wrong answers, {len(storm.failed)} failed requests")
    assert (storm.wrong[:5], storm.failed[:5]) == ([], [])
