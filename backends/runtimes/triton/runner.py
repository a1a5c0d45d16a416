"""Run a model that gives one response to each request."""

import time
from collections.abc import Sequence
from types import CoroutineType
from typing import Any

from backends.errors import BundleError
from backends.execution.failures import is_out_of_memory
from backends.messages import Item
from backends.plugins.context import Context
from backends.plugins.encoded import Encoded
from backends.plugins.runner import Runner
from backends.runtimes.triton.api.inference import InferenceRequest, InferenceResponse
from backends.runtimes.triton.codec import Codec, raised
from backends.runtimes.triton.model import Model
from backends.runtimes.triton.senders import SingleSender
from backends.tensors.grouping import halves

Result = Encoded | BaseException | SingleSender
"""A sender stands for a response that the model has yet to send."""

_UNBATCHED_SECONDS = 0.01
_PROGRESS_SECONDS = 0.1


class TritonRunner(Runner):
    """Splits the worker's batches into those that the config allows. One worker's main thread uses it."""

    _is_foreign = True

    def __init__(self, model: Model, codec: Codec) -> None:
        self._model = model
        self._codec = codec
        if not codec.is_batching:  # Several at once only save round trips, and each waits for the last.
            self.batch_seconds = _UNBATCHED_SECONDS

    def prepare(self, item: Item | None, context: Context) -> InferenceRequest:
        assert context._call
        request = self._codec.request(context._call, context.parameters)
        request._sender = SingleSender(self._codec, context._call)
        return request

    def predict(self, items: list[InferenceRequest], contexts: list[Context]) -> list[Any]:
        results: list[Any] = [None] * len(items)
        reported_at = time.monotonic()
        for positions in self._codec.batches(items):
            if time.monotonic() - reported_at > _PROGRESS_SECONDS:  # `worker_timeout` is for one `execute`.
                contexts[positions[0]].report_progress()
                reported_at = time.monotonic()
            outputs = self._run([items[at] for at in positions], [contexts[at] for at in positions])
            for position, output in zip(positions, outputs, strict=True):
                results[position] = output
        return [result.wait() if type(result) is SingleSender else result for result in results]

    def on_worker_exit(self) -> None:
        self._model.finalize()

    def _run(self, requests: list[InferenceRequest], contexts: Sequence[Context]) -> list[Result]:
        """Call `execute`. If it raises for several requests, run them again in halves.

        The pipeline would do that too, but for all of the worker's batch, of which the rest has had its turn.
        """
        senders: list[Any] = [request._sender for request in requests]
        try:
            returned = self._model.execute([*requests])
            if isinstance(returned, CoroutineType):
                returned = self._model.schedule(returned).result()
            return [*map(_result, _responses(returned, len(senders)), senders)]
        except BaseException as error:
            if len(senders) == 1 or is_out_of_memory(error) or any(sender.has_sent for sender in senders):
                return [sender if sender.has_sent else raised(error, sender.call) for sender in senders]
        results = []
        for half in halves(contexts):
            results += self._run([self.prepare(None, context) for context in half], half)
        return results


def _responses(returned: object, count: int) -> list[object]:
    if returned is None:
        return [None] * count
    if not isinstance(returned, list):
        raise BundleError(f"execute must return a list of InferenceResponse, not {type(returned).__name__}")
    if len(returned) != count:
        raise BundleError(f"execute returned {len(returned)} responses for {count} requests")
    return returned


def _result(response: object, sender: SingleSender) -> Result:
    if response is None or sender.has_sent:
        return sender
    if not isinstance(response, InferenceResponse):
        return BundleError(
            f"execute must return a list of InferenceResponse, not of {type(response).__name__}"
        )
    return sender.encode(response)
