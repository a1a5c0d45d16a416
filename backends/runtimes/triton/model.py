"""An initialised `TritonPythonModel`, and the event loop of its async code."""

import asyncio
import functools
import inspect
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any

from backends.runtimes.triton.api.inference import InferenceRequest


class Model:
    """The model's object and its event loop. A runner owns it, and calls `execute` on one thread."""

    def __init__(self, instance: Any) -> None:
        self._instance = instance
        self.is_async = inspect.iscoroutinefunction(instance.execute)

    def execute(self, requests: list[InferenceRequest]) -> Any:
        """What the model returns: a coroutine for `schedule`, if its `execute` is async."""
        return self._instance.execute(requests)

    def schedule(self, coroutine: Coroutine[Any, Any, Any]) -> Future[Any]:
        return asyncio.run_coroutine_threadsafe(_without_exit(coroutine), self._loop)

    def finalize(self) -> None:
        if hasattr(self._instance, "finalize"):
            self._instance.finalize()

    @functools.cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        """It runs between requests too, so that the model's tasks, locks and connections last."""
        loop = asyncio.new_event_loop()
        threading.Thread(target=loop.run_forever, name="model loop", daemon=True).start()
        return loop


async def _without_exit(coroutine: Coroutine[Any, Any, Any]) -> Any:
    """`SystemExit` would stop the loop, and every later request would hang."""
    try:
        return await coroutine
    except SystemExit as error:
        raise RuntimeError(f"the model's code called sys.exit({error.code!r})") from error
