"""What checking a named key costs, with a model that does next to nothing."""

from contextlib import closing
from dataclasses import replace

from modelbay import Client

from . import overhead, servers
from .load import as_json
from .stage import Stage
from .workload import Contender, Target, Turn, Workload

ADMIN_TOKEN = "benchmark"
WITH_KEY, WITHOUT = "modelbay with a key", "modelbay without a token"


def start_with_key(stage: Stage) -> Turn:
    """The key has all that a request is checked against: a role, a scope and a rate."""
    servers.modelbay(stage, servers.MODELS / "double", token=ADMIN_TOKEN)
    with closing(Client(stage.url, ADMIN_TOKEN)) as client:
        key = client.add_key("bench", "predict", backends=["other", "mod*"], rate=1_000_000)
    request = as_json("/api/v1/backends/model/predict", overhead.PLAIN)
    headers = request.headers | {"Authorization": f"Bearer {key['token']}"}
    return overhead.warmed_up(stage, replace(request, headers=headers))


WORKLOAD = Workload(
    "keys",
    "The cost of a named key",
    [overhead.RATE, overhead.LATENCY],
    [Contender(WITH_KEY, "a scope and a rate", start_with_key), replace(overhead.modelbay(), name=WITHOUT)],
    [Target(overhead.RATE, 0.95, WITHOUT, ours=WITH_KEY)],
)
