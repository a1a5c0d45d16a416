"""Count the requests that were turned away before a backend's queue could count them."""

from serving.api.request import HttpRequest
from serving.errors import DENIAL_CODES, ModelbayError
from serving.metrics import Metrics
from serving.pool.request import Overloaded


def failed(http: HttpRequest, metrics: Metrics, error: ModelbayError) -> None:
    if error.code in DENIAL_CODES:
        metrics.denied(http.caller.name, error.code)
    elif error.code == "queue_full" and not isinstance(error, Overloaded):
        metrics.shed()
